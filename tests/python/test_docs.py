"""Runs the documentation's examples as they are written, but for the server's port."""

import json
import re
import shutil
import subprocess
import sys

import grpc
import pytest

from support import ROOT, require_programs


def examples(page, language, server):
    text = (ROOT / "docs" / page).read_text().replace("127.0.0.1:50051", server.address)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_grpcurl(server):
    require_programs("grpcurl")
    pool, graph, services = (
        subprocess.check_output(["bash", "-ec", example], text=True)
        for example in examples("protocol.md", "sh", server)
        if example.startswith("grpcurl")
    )
    assert json.loads(pool)["outputs"][0]["values"] == [2, 4, 7]
    assert json.loads(graph)["grads"][0]["values"] == pytest.approx([0, 0.1966], abs=1e-4)
    assert "opwire.v1.Opwire\n" in services
    assert '"name": "conv2d"' in services


def test_standard_health(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10)
    assert reply == b"\x08\x01"  # HealthCheckResponse(status=SERVING)


def test_generated_stubs_alone(server, tmp_path):
    require_programs("protoc", "grpc_python_plugin")
    # The same generators as in grpcio-tools, from the build's own gRPC.
    (command,) = (text for text in examples("protocol.md", "sh", server) if "protoc" in text)
    plugin = f"protoc --plugin=protoc-gen-grpc_python={shutil.which('grpc_python_plugin')}"
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    command = command.replace("python -m grpc_tools.protoc", plugin)
    subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True)

    (script,) = examples("protocol.md", "python", server)
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == re.findall(r"print.*# (.*)", script)


def test_python_page(server):
    names = {}
    exec("".join(examples("python.md", "python", server)), names)
    assert names["dw"].shape == names["w"].shape
