"""The client when the server is absent, silent or dying, and when its caller gives up."""

import concurrent.futures
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from support import fails, random, resident_bytes, suspended, wait_until

pytestmark = pytest.mark.usefixtures("each_transport")

SMALL, LARGE = random(8), random(4 << 20)


def assert_works(client):
    assert_array_equal(client.run("relu", [SMALL]).outputs[0], np.maximum(SMALL, 0))


@pytest.mark.parametrize("listening", [False, True], ids=["closed port", "silent port"])
def test_no_server(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with opwire.Client(address, connect_timeout=0.2) as client:
            with fails("UNAVAILABLE", address):
                client.run("relu", [SMALL])
            with fails("UNAVAILABLE", address):
                client.describe()


def test_a_new_session_follows_the_death_of_the_server(start_server):
    first = start_server()
    with opwire.Client(first.address) as client:
        held = client.put(SMALL)
        with suspended(first):
            futures = [client.submit("relu", [x]) for x in (SMALL, LARGE)]
            tied = client.submit("relu", [held])
            first.process.kill()
        with fails("NOT_FOUND", "lost when its session ended"):
            tied.result()
        first.process.wait()

        start_server(listen=first.address)
        for future, x in zip(futures, (SMALL, LARGE), strict=True):
            assert_array_equal(future.result().outputs[0], np.maximum(x, 0))
        same_id = client.put(-SMALL)
        with fails("NOT_FOUND", "lost when its session ended"):
            held.numpy()
        held.free()
        assert_array_equal(same_id.numpy(), -SMALL)


@pytest.mark.parametrize("x", [SMALL, LARGE], ids=["inline", "upload"])
def test_deadlines_hold_while_the_server_is_silent(server, client, x):
    assert_works(client)
    with suspended(server):
        future = client.submit("relu", [x], timeout=0.05, keep=True)
        with fails("DEADLINE_EXCEEDED"):
            client.run("relu", [x], timeout=0.05, keep=True)
        with fails("DEADLINE_EXCEEDED"):
            future.result()
    assert_works(client)
    wait_until(lambda: resident_bytes(server) == 0)


def test_a_spent_deadline_fails_at_once(client):
    with fails("DEADLINE_EXCEEDED"):
        client.run("relu", [SMALL], timeout=0)


def test_cancelled_calls_leave_nothing_behind(server, client):
    assert_works(client)
    with suspended(server):
        futures = [client.submit("relu", [x], keep=True) for x in [SMALL] * 10 + [LARGE]]
        assert all(future.cancel() for future in futures)
        assert not concurrent.futures.wait(futures, timeout=10).not_done
    assert_works(client)
    wait_until(lambda: resident_bytes(server) == 0)
    wait_until(lambda: server.metric("opwire_memory_bytes", use="working") == 0)


def test_submit_blocks_at_the_cap(server, client):
    assert_works(client)
    futures = []
    with suspended(server):
        while True:
            assert len(futures) < 100_000
            futures.append(client.submit("relu", [SMALL]))
            # Only a call that waited for room can have expired by the time submit returns.
            probe = client.submit("relu", [SMALL], timeout=0.2)
            if probe.done():
                break
            probe.cancel()
        with fails("DEADLINE_EXCEEDED"):
            probe.result()
    assert all(future.result().outputs for future in futures)


def test_ctrl_c_cancels_only_its_call(server, client):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start with it off.
    held = client.put(SMALL)
    with suspended(server):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            client.run("relu", [LARGE], keep=True)
    assert_array_equal(held.numpy(), SMALL)
    del held
    wait_until(lambda: resident_bytes(server) == 0)


def test_close_fails_unfinished_calls(server, client):
    assert_works(client)
    with suspended(server):
        future = client.submit("relu", [SMALL])
        client.close()
        with fails("CANCELLED", "closed"):
            future.result()
    with fails("FAILED_PRECONDITION", "closed"):
        client.run("relu", [SMALL])


def test_a_dropped_client_finishes_its_calls_and_ends_its_session(server):
    future = opwire.Client(server.address).submit("relu", [LARGE])
    assert_array_equal(future.result().outputs[0], np.maximum(LARGE, 0))
    wait_until(lambda: server.metric("opwire_sessions") == 0)
    wait_until(lambda: not any("opwire" in thread.name for thread in threading.enumerate()))


def test_a_callback_may_submit_but_not_wait(server, client):
    outcomes = []

    def callback(_):
        try:
            client.run("relu", [SMALL])
        except opwire.Error as error:
            outcomes.extend([error, client.submit("relu", [SMALL])])

    assert_works(client)
    with suspended(server):
        client.submit("relu", [SMALL]).add_done_callback(callback)
    error, future = wait_until(lambda: outcomes)
    assert "callback" in error.message
    assert future.result().outputs


def test_what_cannot_fit_is_refused(start_server):
    with opwire.Client(start_server("--memory-limit", "64MiB").address) as client:
        with fails("RESOURCE_EXHAUSTED"):
            client.put(np.zeros(80 << 20, np.uint8))
        assert_works(client)


def test_a_program_exits_cleanly_without_closing(server):
    program = f"""
import opwire, numpy
client = opwire.Client({server.address!r})
held = client.put([1.0])
futures = [client.submit("relu", [numpy.ones(1 << 20)]) for _ in range(4)]
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, b"")
