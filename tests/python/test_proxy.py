"""The Python client behind a real nginx."""

import contextlib
import re
import socket
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from support import ROOT, fails, random, require_programs, wait_until

require_programs("nginx")
pytestmark = pytest.mark.usefixtures("each_transport")

MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    include server.conf;
}
"""
# nginx resets a stream whose request exceeds 1 MiB, or that is idle for 60 s.
DEFAULT_CONFIG = "server { listen 50052 http2; location / { grpc_pass grpc://127.0.0.1:50051; } }"
(DOCUMENTED_CONFIG,) = re.findall(
    r"^```nginx\n(.*?)^```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.M | re.S
)


@pytest.fixture
def connect_through_nginx(server, tmp_path):
    """Starts nginx with a `server` block, whose ports it replaces, and returns a Client of it."""
    with contextlib.ExitStack() as cleanup:

        def connect(config):
            with socket.create_server(("127.0.0.1", 0)) as placeholder:
                port = placeholder.getsockname()[1]
            config = config.replace("listen 50052", f"listen 127.0.0.1:{port}")
            (tmp_path / "server.conf").write_text(config.replace("127.0.0.1:50051", server.address))
            (tmp_path / "nginx.conf").write_text(MAIN_CONFIG)
            command = ["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command)).kill)
            wait_until((tmp_path / "nginx.pid").exists)  # Written once it listens.
            return cleanup.enter_context(opwire.Client(f"127.0.0.1:{port}"))

        yield connect


def make_inputs(call_count):
    """Of 64 KiB each."""
    return [random(16 << 10, seed=seed) for seed in range(call_count)]


def assert_is_relu(result, x):
    assert_array_equal(result.outputs[0], np.maximum(x, 0))


def test_sequential_calls_survive_resets(connect_through_nginx):
    client = connect_through_nginx(DEFAULT_CONFIG)
    held = client.put([1.0])
    for x in make_inputs(64):
        assert_is_relu(client.run("relu", [x]), x)
    with fails("NOT_FOUND", "lost.*proxy"):
        held.numpy()


@pytest.mark.parametrize("call_count", [16, 100])
def test_pipelined_calls_survive_resets(connect_through_nginx, call_count):
    client, inputs = connect_through_nginx(DEFAULT_CONFIG), make_inputs(call_count)
    futures = [client.submit("relu", [x]) for x in inputs]
    for future, x in zip(futures, inputs, strict=True):
        assert_is_relu(future.result(60), x)


def test_a_call_above_the_limit_names_the_likely_cause(connect_through_nginx):
    with fails("UNAVAILABLE", "proxy.*tried 4 times"):
        connect_through_nginx(DEFAULT_CONFIG).run("relu", [random(1 << 20)])


def test_a_call_follows_an_idle_timeout(connect_through_nginx):
    client = connect_through_nginx(
        DEFAULT_CONFIG.replace("grpc_pass", "grpc_read_timeout 1s; grpc_pass")
    )
    held, x = client.put([1.0]), random(8)
    wait_until(lambda: not held.alive)
    assert_is_relu(client.run("relu", [x]), x)


def test_the_documented_settings_keep_one_session(connect_through_nginx):
    client = connect_through_nginx(DOCUMENTED_CONFIG)
    held = client.put([1.0])
    for x in [*make_inputs(64), random(4 << 20)]:
        assert_is_relu(client.run("relu", [x]), x)
    assert held.numpy() == [1.0]
    assert client.describe().ops
