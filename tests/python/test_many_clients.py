"""Processes that hold many Clients, which share their threads."""

import contextlib
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from support import fails, random, suspended, wait_until

X = random(8)


@pytest.fixture
def open_clients():
    """Returns Clients that each have a session, and closes them after the test."""
    with contextlib.ExitStack() as cleanup:

        def connect(server, client_count):
            clients = [
                cleanup.enter_context(opwire.Client(server.address)) for _ in range(client_count)
            ]
            for client in clients:
                client.run("relu", [X], timeout=60)
            return clients

        yield connect


def run_program(server, body):
    """Runs `body` in a process that has `clients`, a list of 16 with a session each."""
    setup = f"""
import os, signal, sys, numpy, opwire
address = {server.address!r}
clients = [opwire.Client(address) for _ in range(16)]
held = [client.put([1.0]) for client in clients]
"""
    command = [sys.executable, "-W", "ignore:This process", "-c", setup + textwrap.dedent(body)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_further_clients_take_no_threads(server, open_clients):
    clients = open_clients(server, 8)
    thread_count = threading.active_count()
    clients += open_clients(server, 200)
    assert threading.active_count() <= thread_count

    futures = [client.submit("relu", [X * index]) for index, client in enumerate(clients)]
    for index, future in enumerate(futures):
        assert_array_equal(future.result(60).outputs[0], np.maximum(X * index, 0))
    for client in clients:
        client.close()
    wait_until(lambda: server.metric("opwire_sessions") == 0)
    wait_until(lambda: not any("opwire" in thread.name for thread in threading.enumerate()))


def test_a_large_tensor_crosses_the_shared_loop(server, open_clients):
    x = random(4 << 20)
    assert_array_equal(open_clients(server, 8)[-1].run("relu", [x]).outputs[0], np.maximum(x, 0))


def test_deadlines_hold_while_a_callback_blocks_the_shared_loop(server, open_clients):
    *_, blocker, client = open_clients(server, 8)
    entered, released = threading.Event(), threading.Event()
    with suspended(server):
        blocker.submit("relu", [X]).add_done_callback(lambda _: (entered.set(), released.wait(60)))
    assert entered.wait(20)
    with fails("DEADLINE_EXCEEDED"):
        client.run("relu", [X], timeout=0.05)
    released.set()
    assert_array_equal(client.run("relu", [X]).outputs[0], np.maximum(X, 0))


def test_system_exit_in_a_callback_does_not_stop_other_clients(server, open_clients):
    *_, exiting, client = open_clients(server, 8)
    with suspended(server):
        exiting.submit("relu", [X], timeout=0.5).add_done_callback(lambda _: sys.exit())
        with fails("DEADLINE_EXCEEDED"):
            client.submit("relu", [X], timeout=0.6).result(20)


@pytest.mark.parametrize(
    "body",
    [
        "futures = [client.submit('relu', [numpy.ones(1 << 16)]) for client in clients]",
        "for client in clients: client.close()",
    ],
    ids=["open", "closed"],
)
def test_a_program_with_many_clients_exits_cleanly(server, body):
    finished = run_program(server, body)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_forked_child_cannot_use_or_disturb_inherited_clients(server):
    finished = run_program(
        server,
        """
        if os.fork() == 0:
            signal.alarm(30)
            try:
                clients[-1].describe()
            except opwire.Error as error:
                print(error.code.name)
            for client in clients:
                client.close()
            own_clients = [opwire.Client(address) for _ in range(8)]
            print(sum(client.run("relu", [[1.0]]).outputs[0][0] for client in own_clients))
            sys.stdout.flush()
            os._exit(0)
        os.wait()
        print(sum(tensor.numpy()[0] for tensor in held))
        """,
    )
    assert finished.stdout.split() == ["FAILED_PRECONDITION", "8.0", "16.0"], finished.stderr
