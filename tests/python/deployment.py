"""The files of deploy/, and the chart as helm renders it."""

import json
import subprocess

import yaml

from support import ROOT

CHART = ROOT / "deploy/helm/opwire"
ALERTS = CHART / "files/alerts.yaml"
DASHBOARD = CHART / "files/dashboard.json"

IMAGE = {"image": {"repository": "opwire"}}
SECURE = IMAGE | {"tls": {"secretName": "tls"}, "auth": {"tokens": {"secretName": "tokens"}}}
MONITORED = SECURE | {
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True, "labels": {"release": "monitoring"}},
    "dashboard": {"enabled": True},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}


def helm(values, *arguments):
    command = ["helm", *arguments, CHART, "--namespace=ml", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), text=True, capture_output=True)


def render(values, release="opwire"):
    """The manifests by kind. The headless Service's is "Headless"."""
    rendered = helm(values, "template", release)
    assert rendered.returncode == 0, rendered.stderr
    return {
        "Headless"
        if manifest["metadata"]["name"].endswith("-headless")
        else manifest["kind"]: manifest
        for manifest in yaml.safe_load_all(rendered.stdout)
        if manifest
    }


def alert_rules():
    return [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]
