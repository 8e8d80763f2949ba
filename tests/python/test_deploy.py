"""What the chart and the Compose files say, and that the real server accepts it."""

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import grpc
import pytest
import yaml

from deployment import ALERTS, CHART, DASHBOARD, IMAGE, MONITORED, SECURE, alert_rules, helm, render
from support import ROOT, require_programs, wait_until

require_programs("helm", "openssl")

COMPOSE = ROOT / "deploy/compose"
CPU_ONLY = IMAGE | {"insecure": True, "gpu": {"enabled": False, "runtimeClassName": "nvidia"}}
CLAIM = {"persistentVolumeClaim": {"claimName": "kernels"}}
TUNED = SECURE | {
    "auth": {
        "tokens": {"secretName": "tokens"},
        "clientCa": {"secretName": "ca"},
        "certificateNames": ["trainer", "batch jobs"],
    },
    "gpu": {"count": 2, "runtimeClassName": "nvidia", "kernelCacheVolume": CLAIM},
    "nodeSelector": {"pool": "gpus"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "podLabels": {"team": "vision"},
    "listenHost": "[::]",
    "startupSeconds": 901,
    "shutdown": {"graceSeconds": 600},
    "server": {
        "threads": 1,
        "memoryLimit": "1Gi",
        "gpuMemoryLimit": 8_000_000_000,
        "kernelCacheSize": "1Gi",
        "maxMessageSize": "16MiB",
        "maxQueue": 1_000_000,
        "maxSessions": 7,
        "maxJobTime": 90,
        "progressTimeout": 2.5,
        "logRequests": False,
        "otlpEndpoint": "http://127.0.0.1:4317",
        "traceRatio": 0,
    },
}
VALUES = {"secure": SECURE, "cpu": CPU_ONLY, "tuned": TUNED, "monitored": MONITORED}


@pytest.fixture(scope="module")
def charts():
    return {name: render(values) for name, values in VALUES.items()}


def pod_of(chart):
    return chart["Deployment"]["spec"]["template"]["spec"]


def container_of(chart):
    (container,) = pod_of(chart)["containers"]
    return container


def environment_of(chart):
    return {variable["name"]: variable["value"] for variable in container_of(chart)["env"]}


def run_server(*flags, environment):
    command = [os.environ["OPWIRE_SERVER"], *flags]
    return subprocess.run(command, env=environment, text=True, capture_output=True, timeout=30)


def assert_accepted(environment):
    """The server reads every variable and passes its checks, then stops before it listens."""
    known = re.findall(r"OPWIRE_\w+", run_server("--help", environment={}).stdout)
    assert {name for name in environment if name.startswith("OPWIRE_")} <= set(known)
    gpu = {"OPWIRE_REQUIRE_GPU": "true", "OPWIRE_GPU_LIBRARY": "/absent"}
    others = {name: value for name, value in environment.items() if name != "OPWIRE_NO_GPU"}
    assert "--require-gpu: " in run_server(environment=gpu | others).stderr


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_lints_and_the_server_accepts_its_settings(charts, name):
    linted = helm(VALUES[name], "lint", "--strict")
    assert linted.returncode == 0, linted.stdout
    assert_accepted(environment_of(charts[name]))


def test_every_server_value_reaches_the_server(charts):
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert TUNED["server"].keys() == schema["properties"]["server"]["properties"].keys()
    environment = environment_of(charts["tuned"])
    assert environment["OPWIRE_MAX_QUEUE"] == "1000000"
    assert environment["OPWIRE_TRACE_RATIO"] == "0"


def test_the_chart_has_the_servers_version():
    version = run_server("--version", environment={}).stdout.strip()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"insecure": True}, "image.repository"),
        (IMAGE, "insecure=true"),
        (SECURE | {"tls": {}}, "insecure=true"),
        (SECURE | {"auth": {}}, "insecure=true"),
        (IMAGE | {"insecure": "false"}, "boolean"),
        (CPU_ONLY | {"auth": {"clientCa": {"secretName": "ca"}}}, "needs tls.secretName"),
        (SECURE | {"server": {"maxQeue": 1}}, "maxQeue"),
        (SECURE | {"resources": {"limits": {"memory": None}}}, "memory"),
        (MONITORED | {"serviceMonitor": {}}, "serviceMonitor.enabled"),
        (MONITORED | {"autoscaling": {"enabled": True}}, "prometheusUrl"),
    ],
)
def test_unsafe_or_mistaken_values_are_refused(values, message):
    rendered = helm(values, "template", "opwire")
    assert rendered.returncode != 0
    assert message in rendered.stderr


def test_the_defaults_are_hardened_and_need_no_spare_gpu(charts):
    chart = charts["secure"]
    pod, container = pod_of(chart), container_of(chart)
    assert chart.keys() == {"Deployment", "Service", "Headless", "PodDisruptionBudget"}
    assert "OPWIRE_INSECURE" not in environment_of(chart)
    assert (pod["enableServiceLinks"], pod["automountServiceAccountToken"]) == (False, False)
    assert f"USER {pod['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert container["resources"] == {"limits": {"cpu": 4, "memory": "16Gi", "nvidia.com/gpu": 1}}
    assert chart["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    (port,) = chart["Service"]["spec"]["ports"]
    assert (port["name"], port["appProtocol"]) == ("grpc", "tls")
    assert chart["Headless"]["spec"]["clusterIP"] == "None"


def test_placement_follows_the_values(charts):
    tuned, cpu = charts["tuned"], charts["cpu"]
    pod = pod_of(tuned)
    assert (pod["runtimeClassName"], pod["nodeSelector"]) == ("nvidia", {"pool": "gpus"})
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert container_of(tuned)["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert environment_of(tuned)["OPWIRE_REQUIRE_GPU"] == "true"
    assert environment_of(cpu)["OPWIRE_NO_GPU"] == "true"
    assert not re.search("nvidia|REQUIRE_GPU", json.dumps(cpu))


def test_kubernetes_waits_longer_than_the_server(charts):
    tuned = charts["tuned"]
    container = container_of(tuned)
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert environment_of(tuned)["OPWIRE_GRACE_PERIOD"] == "600"
    assert pod_of(tuned)["terminationGracePeriodSeconds"] > delay + 600
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 901
    assert tuned["Deployment"]["spec"]["progressDeadlineSeconds"] > 901 + 600


def test_selectors_match_even_with_the_longest_release_name():
    chart = render(MONITORED | {"podLabels": {"app.kubernetes.io/name": "x"}}, release="r" * 53)
    labels = chart["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    for kind in ("Deployment", "PodDisruptionBudget", "Service", "Headless"):
        selector = chart[kind]["spec"]["selector"]
        assert selector.get("matchLabels", selector).items() <= labels
        assert len(chart[kind]["metadata"]["name"]) <= 63
    monitored = chart["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items()
    assert monitored <= chart["Headless"]["metadata"]["labels"].items()
    assert not monitored <= chart["Service"]["metadata"]["labels"].items()
    scaled = chart["ScaledObject"]["spec"]["scaleTargetRef"]["name"]
    assert scaled == chart["Deployment"]["metadata"]["name"]
    assert "replicas" not in chart["Deployment"]["spec"]


def test_monitoring_queries_only_its_own_release(charts):
    chart = charts["monitored"]
    relabeling = chart["ServiceMonitor"]["spec"]["endpoints"][0]["relabelings"][0]
    assert (relabeling["targetLabel"], relabeling["replacement"]) == ("job", "ml/opwire")
    rules = chart["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert [rule["annotations"] for rule in rules] == [r["annotations"] for r in alert_rules()]
    scaling = chart["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"]
    for query in [scaling, *(rule["expr"] for rule in rules)]:
        jobs = re.findall(r'\b(?:up|opwire_\w+)(?:\{job="(.*?)")?', query)
        assert set(jobs) == {"ml/opwire"}, query
    assert chart["PrometheusRule"]["metadata"]["labels"]["release"] == "monitoring"
    assert chart["ConfigMap"]["data"] == {"opwire.json": DASHBOARD.read_text()}


def mount_secrets(chart, root, version):
    """Writes new credentials as the kubelet does, by switching a link to a folder. Returns them."""
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout -"
    request += f" -subj /CN={version} -addext subjectAltName=IP:127.0.0.1"
    pems = subprocess.run(request.split(), capture_output=True, check=True).stdout
    start = pems.index(b"-----BEGIN CERTIFICATE")
    key, certificate = pems[:start], pems[start:]
    token = f"token-{version:032}"
    content = {
        "tls.key": key,
        "tls.crt": certificate,
        "ca.crt": certificate,
        "tokens": token.encode(),
    }

    secrets = {v["name"]: v["secret"] for v in pod_of(chart)["volumes"] if "secret" in v}
    for mount in container_of(chart)["volumeMounts"]:
        assert "subPath" not in mount
        folder = root / Path(mount["mountPath"]).relative_to("/")
        (folder / version).mkdir(parents=True)
        for item in secrets.get(mount["name"], {"items": []})["items"]:
            (folder / version / item["path"]).write_bytes(content[item["key"]])
            if not (folder / item["path"]).is_symlink():
                (folder / item["path"]).symlink_to(f"..data/{item['path']}")
        (folder / "..next").symlink_to(version)
        (folder / "..next").replace(folder / "..data")
    return grpc.ssl_channel_credentials(certificate, key, certificate), token


def test_a_pod_passes_its_probes_and_takes_new_secrets(charts, start_server, tmp_path):
    def accepts(credentials, token):
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(server.address, credentials, options) as channel:
            describe = channel.unary_unary("/opwire.v1.Opwire/Describe")
            call = describe.future(b"", metadata=[("authorization", f"Bearer {token}")], timeout=10)
            return call.code() == grpc.StatusCode.OK

    chart = charts["tuned"]
    old = mount_secrets(chart, tmp_path, "old")
    environment = {
        name: f"{tmp_path}{value}" if value.startswith("/") else value
        for name, value in environment_of(chart).items()
        if name not in ("OPWIRE_REQUIRE_GPU", "OPWIRE_OTLP_ENDPOINT")
    }
    server = start_server(environment=environment)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        url = f"http://{server.metrics_address}{container_of(chart)[probe]['httpGet']['path']}"
        with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
            assert response.status == 200
    assert server.metric("opwire_memory_limit_bytes", device="cpu") == 2**30
    assert accepts(*old)

    new = mount_secrets(chart, tmp_path, "new")
    wait_until(lambda: accepts(*new))
    assert not accepts(*old)
    assert not accepts(new[0], old[1])


def compose_services(name):
    # BaseLoader passes over Compose's own tags.
    return yaml.load((COMPOSE / name).read_text(), yaml.BaseLoader)["services"]


def test_the_server_accepts_the_settings_of_compose():
    image = dict(re.findall(r"(OPWIRE_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
    server = compose_services("compose.yaml")["server"]
    gpu = compose_services("compose.gpu.yaml")["server"]
    assert_accepted(image | server["environment"] | gpu["environment"])
    grace = int(server["environment"]["OPWIRE_GRACE_PERIOD"])
    assert int(server["stop_grace_period"].removesuffix("s")) > grace
    (job,) = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())["scrape_configs"]
    port = image["OPWIRE_METRICS_LISTEN"].rpartition(":")[2]
    assert job == {"job_name": "opwire", "static_configs": [{"targets": [f"server:{port}"]}]}


def test_a_gpu_pod_keeps_kernels_in_a_volume(charts):
    for name, source in [("secure", {"emptyDir": {}}), ("tuned", CLAIM)]:
        mount = {
            "name": "kernels",
            "mountPath": environment_of(charts[name])["OPWIRE_KERNEL_CACHE_DIR"],
        }
        assert mount in container_of(charts[name])["volumeMounts"]
        assert {"name": "kernels"} | source in pod_of(charts[name])["volumes"]


def test_the_gpu_image_and_compose_keep_kernels_in_a_volume():
    directory = "/var/cache/opwire"
    image = (ROOT / "Dockerfile").read_text().partition("AS gpu")[2]
    assert f"OPWIRE_KERNEL_CACHE_DIR={directory}\n" in image
    assert f"VOLUME {directory}\n" in image
    server = compose_services(COMPOSE / "compose.gpu.yaml")["server"]
    assert server["volumes"] == [f"kernels:{directory}"]


def test_compose_stays_on_loopback_and_shares_the_charts_files():
    services = [
        service for file in COMPOSE.glob("compose*") for service in compose_services(file).values()
    ]
    hosts = {port.split(":")[0] for service in services for port in service.get("ports", [])}
    assert hosts == {"127.0.0.1"}
    sources = [
        volume.split(":")[0] for service in services for volume in service.get("volumes", [])
    ]
    files = {(COMPOSE / source).resolve() for source in sources if source.startswith(".")}
    assert {ALERTS, DASHBOARD} <= files
    assert all(file.is_file() for file in files)
