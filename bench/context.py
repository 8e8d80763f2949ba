"""What every suite is given: the settings, a server, a stopwatch and the report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from report import Report
from stopwatch import Stopwatch

if TYPE_CHECKING:
    import opwire
    from local_server import LocalServer

T = TypeVar("T")

DTYPES = ("f32", "bf16", "f16", "f64")
LAYOUTS = ("first", "last")

# Without these, PyTorch spends much of its time in page faults.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


class Settings(NamedTuple):
    case: Sequence[str]
    dtype: Sequence[str]
    layout: Sequence[str]
    device: str
    threads: int
    quick: bool
    kernels: bool
    workloads: Path

    def selects(self, case: str) -> bool:
        return any(fnmatchcase(case, pattern) for pattern in self.case)

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == "gpu" else "cpu"


@dataclass
class Context:
    settings: Settings
    server: LocalServer
    client: opwire.Client
    stopwatch: Stopwatch
    report: Report
    _cleanup: contextlib.ExitStack
    _shared: dict[Any, Any] = field(default_factory=dict)

    def shared(self, start: Callable[[Settings], contextlib.AbstractContextManager[T]]) -> T:
        """Starts something that several suites use, once, and stops it at the end."""
        if start not in self._shared:
            self._shared[start] = self._cleanup.enter_context(start(self.settings))
        value: T = self._shared[start]
        return value


def plain_environment() -> dict[str, str]:
    """For opwire's own programs, which are timed as users would run them."""
    return {name: value for name, value in os.environ.items() if name not in PEER_ALLOCATOR}


@contextlib.contextmanager
def open_context(settings: Settings) -> Iterator[Context]:
    import torch

    import opwire
    from local_server import LocalServer
    from machine import describe_machine
    from torch_ops import configure_torch

    if settings.device == "gpu" and not torch.cuda.is_available():
        raise SystemExit("--device gpu needs a GPU that PyTorch can use.")
    configure_torch(settings.threads)
    flags = ["--threads", str(settings.threads)]
    flags.append("--require-gpu" if settings.device == "gpu" else "--no-gpu")
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(LocalServer(*flags, environment=plain_environment()))
        client = cleanup.enter_context(opwire.Client(server.address))
        report = Report(describe_machine(settings), show_kernels=settings.kernels)
        yield Context(settings, server, client, Stopwatch(quick=settings.quick), report, cleanup)
