import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import opwire

ROOT = Path(__file__).resolve().parents[2]


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@contextlib.contextmanager
def fails(code, match=None):
    with pytest.raises(opwire.Error, match=match) as caught:
        yield
    assert caught.value.code.name == code, caught.value


def wait_until(condition, seconds=20):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def resident_bytes(server):
    return server.metric("opwire_memory_bytes", use="resident")


@contextlib.contextmanager
def suspended(server):
    """The server keeps its sockets, and answers nothing."""
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def require_programs(*names):
    """Skips where one is missing, except in CI, which must have them all."""
    for name in names:
        if shutil.which(name) is None:
            assert os.environ.get("CI") != "true", f"{name} is not installed"
            pytest.skip(f"{name} is not installed", allow_module_level=True)


def read_user_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) / os.sysconf("SC_CLK_TCK")
