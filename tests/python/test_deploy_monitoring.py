"""The alerts, the dashboard and docs/metrics.md, against a real server and a real Prometheus."""

import json
import math
import queue
import re
import subprocess

import grpc
import pytest
import yaml

import raw
import test_prometheus
from deployment import DASHBOARD, MONITORED, alert_rules, render
from local_server import LocalServer
from opwire.v1 import opwire_pb2 as pb
from support import ROOT, require_programs, wait_until

require_programs("helm", "prometheus", "promtool")

query = test_prometheus.query  # Scrapes this file's server.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("server") / "tokens"
    tokens.write_text(f"trainer {raw.make_token('secret')}\n")
    with LocalServer("--token-file", str(tokens)) as named:
        yield named


@pytest.fixture
def load(server):
    """Holds a resident tensor, and makes some good and bad requests at each call."""
    method = "/opwire.v1.Opwire/"
    token = raw.bearer(raw.make_token("secret"))
    tensor = pb.Tensor(dtype=pb.F32, shape=[4096], data=bytes(4 * 4096))
    put = pb.SessionRequest(commands=[{"request": {"id": 1, "put": {"tensors": [tensor]}}}])
    messages = queue.SimpleQueue()
    messages.put(put.SerializeToString())

    def requests():
        for op, metadata in [("relu", token), ("sigmoid", token), ("no op", token), ("relu", [])]:
            request = pb.ExecuteRequest(op=op, inputs=[tensor]).SerializeToString()
            execute.future(request, metadata=metadata, timeout=10).code()

    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        execute = channel.unary_unary(method + "Execute")
        session = channel.stream_stream(method + "Session")(
            iter(messages.get, None), metadata=token
        )
        wait_until(lambda: server.metric("opwire_client_resident_bytes", client="trainer"))
        yield requests
        messages.put(None)
        session.cancel()


def test_each_alert_fires_and_stays_quiet_when_it_should():
    cases = ROOT / "deploy/alerts_test.yaml"
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    covered = {
        (case["alertname"], "exp_alerts" in case)
        for group in yaml.safe_load(cases.read_text())["tests"]
        for case in group["alert_rule_test"]
    }
    assert covered == {(rule["alert"], fires) for rule in alert_rules() for fires in (True, False)}


def test_compose_configures_prometheus_correctly():
    config = ROOT / "deploy/compose/prometheus.yaml"
    subprocess.run(["promtool", "check", "config", "--syntax-only", config], check=True)


def test_every_query_has_data_under_load(load, query):
    def has_data(expression):
        load()
        return any(map(math.isfinite, query(expression)))

    dashboard = json.loads(DASHBOARD.read_text())
    queries = [
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])
    ]
    queries += re.findall(
        r"label_values\((.*), \w+\)", "\n".join(v["query"] for v in dashboard["templating"]["list"])
    )
    # An alert on a misspelt name would never fire. This load has neither of these codes.
    for rule in alert_rules():
        selectors = re.findall(r"\w+\{.*?\}", rule["expr"])
        queries += [re.sub("INTERNAL|RESOURCE_EXHAUSTED", "OK", selector) for selector in selectors]
    assert len(queries) > 30

    wait_until(lambda: has_data("increase(opwire_request_phase_seconds_count[1m]) > 9"), seconds=60)
    for expression in queries:
        for name, value in {"$job": "opwire", "$instance": ".*", "$__rate_interval": "1m"}.items():
            expression = expression.replace(name, value)
        assert has_data(expression), expression

    scaling = render(MONITORED)["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"]
    assert query(scaling) == [0], "a release with no requests"
    (queue_seconds,) = query(scaling.replace("ml/opwire", "opwire"))
    assert queue_seconds > 0


def test_the_manual_names_every_metric_label_and_alert(server, load):
    load()
    metrics = server.metrics()
    manual = (ROOT / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(opwire_\w+)` \| (\w+) \|(.*?)\|", manual, re.MULTILINE)
    assert {row[:2] for row in rows} == set(re.findall(r"^# TYPE (\S+) (\S+)", metrics, re.M))
    for name, _, labels in rows:
        sample = re.search(rf"^{name}(_count)?[{{ ].*", metrics, re.MULTILINE)[0]
        assert set(re.findall(r"`(\w+)`", labels)) == set(re.findall(r'(\w+)="', sample)), name
    for value in re.findall(r'(?:phase|use|direction|cache|result)="(.*?)"', metrics):
        assert f"`{value}`" in manual
    assert re.findall(r"^\| `(Opwire\w+)`", manual, re.M) == [r["alert"] for r in alert_rules()]
