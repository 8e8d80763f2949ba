"""What the table of scenarios leaves out: on_draining, Ctrl-C, retries' bounds, and the command."""

import concurrent.futures
import contextlib
import json
import pickle
import signal
import threading
import time

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
import raw
from certificates import authority
from opwire.cli import main
from opwire.v1 import opwire_pb2 as pb
from support import fails, random, resident_bytes, wait_until

pytestmark = pytest.mark.usefixtures("each_transport")

X = random(8)


def assert_works(client, x=X):
    assert_array_equal(client.run("relu", [x]).outputs[0], np.maximum(x, 0))


def test_a_slow_callback_rescues_tensors_and_the_client_moves_on(start_server):
    servers = [start_server(), start_server()]
    rescued = []

    def rescue():
        if not held.alive:
            return
        time.sleep(3.3)  # Silence must not end the session.
        joined = client.put(X)
        rescued.append(client.run("add", [held, joined]).outputs[0])

    with opwire.Client([server.address for server in servers]) as client:
        held = client.put(X)
        client.on_draining(rescue)
        other, home = sorted(servers, key=resident_bytes)
        home.process.terminate()
        wait_until(lambda: not held.alive)
        assert_array_equal(rescued, [2 * X])
        with fails("NOT_FOUND", "lost"):
            held.numpy()
        assert home.process.wait(20) == 0
        moved = client.put(X)
        assert resident_bytes(other) > 0
        assert_array_equal(moved.numpy(), X)


def test_close_runs_the_callbacks_though_one_fails(client, caplog):
    held, rescued = client.put(X), []
    client.on_draining(lambda: 1 / 0)
    client.on_draining(lambda: rescued.append(held.numpy()))
    client.close()
    client.close()
    assert_array_equal(rescued, [X])
    assert "ZeroDivisionError" in caplog.text
    assert not held.alive


def test_a_call_that_kills_every_session_is_given_up():
    sessions = []

    def session(requests, context):
        welcome = pb.Welcome(max_pending_requests=4, inline_bytes=1024, session_id="mock")
        yield pb.SessionResponse(events=[{"welcome": welcome}]).SerializeToString()
        sessions.append(next(requests))
        context.abort(grpc.StatusCode.UNAVAILABLE, "crashed")

    handlers = {"Session": grpc.stream_stream_rpc_method_handler(session)}
    mock = grpc.server(
        concurrent.futures.ThreadPoolExecutor(2),
        [grpc.method_handlers_generic_handler("opwire.v1.Opwire", handlers)],
    )
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    try:
        with opwire.Client(f"127.0.0.1:{port}") as client, fails("UNAVAILABLE", "tried 4 times"):
            client.run("relu", [X], traceparent="00-1-2-01")
    finally:
        mock.stop(0)
    assert sessions == sessions[:1] * 4
    assert pb.SessionRequest.FromString(sessions[0]).commands[0].request.traceparent == "00-1-2-01"


def test_calls_that_wait_for_a_server_can_be_cancelled_or_closed(start_server):
    server = start_server()
    with opwire.Client(server.address, connect_timeout=3600) as client:
        assert_works(client)
        server.stop()
        cancelled, closed = (client.submit("relu", [X]) for _ in range(2))
        assert cancelled.cancel()
    with fails("CANCELLED", "closed"):
        closed.result(20)


# Python only reports an interrupt that falls in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_of_a_restart(start_server):
    server = start_server()
    armed = False

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    def restart():
        server.process.kill()
        server.process.wait()
        return start_server(listen=server.address)

    previous = signal.signal(signal.SIGALRM, interrupt)
    with opwire.Client(server.address) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        assert_works(client)
        try:
            for turn, delay in enumerate(np.random.default_rng(0).uniform(1e-5, 2e-3, 600)):
                if turn == 200:
                    successor = pool.submit(restart)
                with contextlib.suppress(KeyboardInterrupt):
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while armed:
                        client.run("relu", [X], keep=turn % 2 == 0)
        finally:
            armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
        successor.result()
        assert_works(client)
        assert_array_equal(client.put(X).numpy(), X)
    wait_until(lambda: not any("opwire" in thread.name for thread in threading.enumerate()))


def test_request_ids_are_those_of_the_log(start_server, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_server("--log-requests", log=log)
    with opwire.Client(server.address) as client:
        passed = client.run("relu", [X]).request_id
        with pytest.raises(opwire.Error) as caught:
            client.run("relu", [])
    server.stop()
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    failed = pickle.loads(pickle.dumps(caught.value)).request_id
    codes = {line["request_id"]: line["code"] for line in lines if "request_id" in line}
    assert codes == {passed: "OK", failed: "INVALID_ARGUMENT"}
    assert failed in str(caught.value)


def test_the_command_has_the_same_access(start_server, tmp_path, capsys, monkeypatch):
    issuer = authority(tmp_path)
    own, team = issuer.issue("server", "DNS:gpu.test"), issuer.issue("team")
    token = raw.make_token("s3cret")
    (tmp_path / "token").write_text(f"{token}\n")
    server = start_server(
        *("--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", issuer.cert),
        *("--token-file", tmp_path / "token"),
    )
    before = ["--address", server.address, "--tls-ca", str(issuer.cert), "status"]
    line = [*before, "--tls-cert", str(team.cert), "--tls-key", str(team.key)]
    assert main(line) == 1
    assert "another name" in capsys.readouterr().err
    line += ["--tls-server-name", "gpu.test"]
    assert main(line) == 1
    assert "--token-file" in capsys.readouterr().err
    assert main([*line, "--token-file", str(tmp_path / "token")]) == 0
    assert main([*line, "--token", token]) == 0
    monkeypatch.setenv("OPWIRE_TOKEN", token)
    assert main(line) == 0
    assert "s3cret" not in "".join(capsys.readouterr())


def test_the_system_directory_of_authorities_is_trusted(start_server, tmp_path, monkeypatch):
    issuer = authority(tmp_path)
    own = issuer.issue("server")
    server = start_server("--tls-cert", own.cert, "--tls-key", own.key)
    (tmp_path / "certs").mkdir()
    (tmp_path / "certs/0123abcd.0").symlink_to(issuer.cert)
    (tmp_path / "certs/4567abcd.0").symlink_to(tmp_path / "absent")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "certs"))
    with opwire.Client(server.address, tls=True) as client:
        assert_works(client)
