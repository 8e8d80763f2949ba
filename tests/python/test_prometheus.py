"""A real Prometheus scrapes the server, and promtool lints what it serves."""

import http.client
import json
import re
import subprocess
from urllib.parse import urlencode

import pytest

from support import fails, random, require_programs, wait_until

require_programs("prometheus", "promtool")


@pytest.fixture
def server(start_server):
    """A private one, whose counters start at 0."""
    return start_server()


@pytest.fixture
def query(server, tmp_path):
    """Evaluates PromQL, and returns the values."""
    job = {"job_name": "opwire", "static_configs": [{"targets": [server.metrics_address]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    log = tmp_path / "log"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append("--web.listen-address=127.0.0.1:0")

    def evaluate(expression):
        connection = http.client.HTTPConnection(address, timeout=10)
        connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
        with connection.getresponse() as response:
            return [float(row["value"][1]) for row in json.load(response)["data"]["result"]]

    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stderr=file) as prometheus:
        try:
            wait_until(lambda: "ready to receive web requests" in log.read_text())
            address = re.search(r'"Listening on" .*address=(\S+)', log.read_text())[1]
            yield evaluate
        finally:
            prometheus.kill()


def test_prometheus_sees_the_requests(client, query):
    for _ in range(5):
        client.run("sigmoid", [random(100)])
    with fails("INVALID_ARGUMENT"):
        client.run("softmax", [random(100)], {"axis": 3})

    count = 'sum(opwire_request_duration_seconds_count{op="sigmoid"})'
    wait_until(lambda: query(count) == [5], seconds=60)
    wait_until(lambda: query('sum(opwire_requests_total{code="INVALID_ARGUMENT"})') == [1])
    assert query("up") == [1]
    buckets = 'sum by (le) (opwire_request_duration_seconds_bucket{op="sigmoid"})'
    assert 0 < query(f"histogram_quantile(0.5, {buckets})")[0] < 10
    assert query('sum(opwire_tensor_bytes_total{direction="sent"})') == [5 * 400]


def test_promtool_finds_no_fault(server, client):
    client.run("relu", [random(4)], keep=True)
    with fails("INVALID_ARGUMENT"):
        client.run('odd"name\n', [random(4)])
    metrics = server.metrics()
    assert "odd" not in metrics
    command = ["promtool", "check", "metrics"]
    checked = subprocess.run(command, input=metrics, text=True, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
