"""Runs tests/data/client_scenarios.txt, which explains its steps, with the Python client."""

import concurrent.futures
import contextlib
import itertools
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from certificates import authority
from support import ROOT, fails, resident_bytes, wait_until

pytestmark = pytest.mark.usefixtures("each_transport")

TEXT = (ROOT / "tests/data/client_scenarios.txt").read_text("utf-8")
SCENARIOS = dict(re.findall(r"^\[(.*)\]\n((?:.+\n)+)", TEXT, re.MULTILINE))
SMALL, LARGE = 8, 1 << 19
SEEDS = itertools.count()


def ramp(count=SMALL):
    """Different at each call."""
    return np.arange(count, dtype=np.float32) * np.float32(-0.5) + np.float32(next(SEEDS))


def check(result, x):
    assert_array_equal(result.outputs[0], np.maximum(x, 0))


class Steps:
    def __init__(self, folder, start_server, monkeypatch, cleanup):
        self.names = {"dir": str(folder)}
        self._folder, self._start_server, self._cleanup = folder, start_server, cleanup
        self.setenv = monkeypatch.setenv
        self.copy = shutil.copy
        self._servers, self._authorities, self._tensors = {}, {}, {}
        self._records = None
        self._stop = threading.Event()

    def start(self, name, *flags):
        listen = self.names.get(name, "127.0.0.1:0")
        server = self._start_server("--no-gpu", "--threads", "1", *flags, listen=listen)
        self._cleanup.callback(server.process.kill)
        self._servers[name] = server
        self.names |= {name: server.address, f"{name}.port": server.address.split(":")[1]}

    def kill(self, name):
        self._servers[name].process.kill()
        self._servers[name].process.wait()

    def drain(self, name):
        self._servers[name].process.terminate()

    def freeze(self, name):
        self._servers[name].process.send_signal(signal.SIGSTOP)
        os.waitpid(self._servers[name].process.pid, os.WUNTRACED)

    def exited(self, name):
        assert self._servers[name].process.wait(20) == 0

    def records(self, *names):
        self._records = [self.names[name] for name in names]

    def client(self, address, *pairs):
        options = dict(pair.split("=") for pair in pairs)
        for name in options.keys() & {"connect_timeout", "resolve_interval"}:
            options[name] = float(options[name])
        if self._records is not None:
            options["resolver"] = lambda _: self._records
        self._connect = lambda: self._cleanup.enter_context(opwire.Client(address, **options))
        self._connected = None

    @property
    def _client(self):
        """Made at its first use, since that is where the C++ client reports a bad address."""
        self._connected = self._connected or self._connect()
        return self._connected

    def write(self, path, *words):
        Path(path).write_bytes(" ".join(words).encode())

    def authority(self, name):
        self._authorities[name] = authority(self._folder, name)

    def issue(self, issuer, name, host):
        self._authorities[issuer].issue(name, f"DNS:{host}")

    def run(self, timeout="60"):
        x = ramp()
        check(self._client.run("relu", [x], timeout=float(timeout)), x)

    def submit(self):
        self._pending = self._submit()

    def collect(self):
        self._collect(self._pending)

    def load(self):
        def work():
            while not self._stop.is_set():
                pending = self._submit()
                self.run()
                self._collect(pending)

        self.run()
        threads = self._cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(3))
        self._cleanup.callback(self._stop.set)
        self._workers = [threads.submit(work) for _ in range(3)]

    def unload(self):
        self._stop.set()
        for worker in self._workers:
            worker.result()

    def put(self, name):
        x = ramp()
        self._tensors[name] = self._client.put(x), x

    def keep(self, name):
        x = ramp()
        self._tensors[name] = self._client.run("relu", [x], keep=True).outputs[0], x

    def use(self, name):
        held, x = self._tensors[name]
        check(self._client.run("relu", [held]), x)

    def define(self):
        graph = opwire.Graph()
        graph.output(graph.op("relu", [graph.input("x")]))
        self._graph = self._client.define(graph)

    def graph(self):
        x = ramp()
        check(self._client.run(self._graph, [x]), x)

    def oversized(self):
        self._client.run("relu", [ramp()], {"name": "x" * (12 << 20)})

    def describe(self):
        assert self._client.describe().ops

    def identified(self):
        session, number = self._client.run("relu", [ramp()]).request_id.split("-")
        with pytest.raises(opwire.Error) as caught:
            self._client.run("no_such_op", [ramp()])
        assert session
        assert caught.value.request_id == f"{session}-{int(number) + 1}"

    def serving(self, *names):
        goals = {name: self._answered(name) + 10 for name in names}
        self._run_until(lambda: all(self._answered(name) >= goals[name] for name in names))

    def unused(self, name):
        counts = [-1]
        self._run_until(lambda: counts.append(self._answered(name)) or counts[-1] == counts[-2])

    def sessions(self, name, count):
        self._run_until(lambda: self._servers[name].metric("opwire_sessions") == int(count))

    def home(self):
        holders = wait_until(lambda: list(filter(resident_bytes, self._servers.values())))
        (self._servers["home"],) = holders

    def _submit(self):
        inputs = [ramp(count) for count in (SMALL, LARGE, SMALL, SMALL)]
        return [(self._client.submit("relu", [x]), x) for x in inputs]

    def _collect(self, pending):
        for future, x in pending:
            check(future.result(60), x)

    def _answered(self, name):
        return self._servers[name].metric("opwire_requests_total", op="relu", code="OK")

    def _run_until(self, condition):
        def after_calls():
            for _ in range(20):
                self.run()
            return condition()

        wait_until(after_calls)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, tmp_path, start_server, monkeypatch):
    with contextlib.ExitStack() as cleanup:
        steps = Steps(tmp_path, start_server, monkeypatch, cleanup)
        for line in re.findall("^[^#].*", SCENARIOS[name], re.MULTILINE):
            print(line)
            step, _, failure = re.sub("{(.*?)}", lambda m: steps.names[m[1]], line).partition(
                " => "
            )
            verb, *words = (w.replace(r"\n", "\n").replace(r"\r", "\r") for w in step.split())
            code, _, message = failure.partition(" ")
            pattern = f"(?s)^(?!.*s3cret).*{re.escape(message)}"
            with fails(code, pattern) if failure else contextlib.nullcontext():
                getattr(steps, verb)(*words)
