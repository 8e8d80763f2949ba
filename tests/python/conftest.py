"""Real servers for the tests. OPWIRE_SERVER names the program."""

import contextlib
import sys

import pytest

import opwire
from local_server import LocalServer


@pytest.fixture(scope="session")
def server():
    """Shared by all tests, so leave it running."""
    with LocalServer() as shared:
        yield shared


@pytest.fixture
def client(server):
    with opwire.Client(server.address) as fresh:
        yield fresh


@pytest.fixture
def start_server():
    """Starts private servers, with LocalServer's arguments, and stops them after the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(LocalServer(*flags, **options))


@pytest.fixture(params=["threads", "event loop"])
def each_transport(request, monkeypatch):
    """Runs a test as one of a process's first sessions, and again as a later one."""
    max_streams = sys.maxsize if request.param == "threads" else 0
    monkeypatch.setattr("opwire._connection.stream.MAX_THREADED_STREAMS", max_streams)


@pytest.fixture
def device(client):
    """PyTorch's `opwire` device, on `server` and without the CPU fallback."""
    opwire.torch.connect(client, cpu_fallback=False)
    yield "opwire"
    opwire.torch.synchronize()
