"""A whole training step through opwire.torch, beside eager PyTorch in its better layout.

Each side runs in fresh processes, so that their peak memory is that of the one model.
"""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torchvision

import opwire.torch
from context import Context, Settings, plain_environment
from local_server import LocalServer
from report import Row, Table
from stopwatch import Turn
from torch_ops import configure_torch

TARGETS = {"mobilenet_v2": 2.0, "resnet18": 1.1}
BATCH = (16, 3, 224, 224)
_LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
_TOLERANCE = 1e-3


def run(context: Context) -> None:
    for name, target in TARGETS.items():
        if context.settings.selects(name):
            table = Table(f"Training step of {name}", "eager PyTorch", mean_target=target)
            context.report.add(table, _measure(context, name))


def _measure(context: Context, name: str) -> Row:
    settings = context.settings
    gpu_flag = "--require-gpu" if settings.device == "gpu" else "--no-gpu"
    flags = "--threads", str(settings.threads), gpu_flag
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(LocalServer(*flags, environment=plain_environment()))
        sides: list[tuple[Any, ...]] = [(name, settings, "first", server.address)]
        sides += [(name, settings, layout, None) for layout in settings.layout]
        ours, *peers = (cleanup.enter_context(_Trainer.start(*side)) for side in sides)
        our_time, *times = context.stopwatch.compare(*(side.turn for side in (ours, *peers)))
        best = times.index(min(times))
        peer = peers[best]
        error = max(abs(a / b - 1) for a, b in zip(ours.losses, peer.losses, strict=True))
        note = (
            f"channels {settings.layout[best]}; peak memory {_peak_mib(server.process.pid)} MiB, "
            f"PyTorch's {_peak_mib(peer.pid)} ({peer.idle_mib} before the model)"
        )
    disagreement = None if error <= _TOLERANCE else f"the losses differ by {error:.1e}"
    return Row(name, our_time, times[best], disagreement=disagreement, note=note)


def _peak_mib(pid: int | str) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) >> 10


class _Trainer:
    """A process that trains a model, here or on a server, one step at a time."""

    def __init__(self, worker: ProcessPoolExecutor, *arguments: Any) -> None:
        self.pid, self.idle_mib, self.losses = worker.submit(_prepare, *arguments).result()
        self.turn: Turn = lambda _: worker.submit(_time_steps).result()

    @classmethod
    @contextlib.contextmanager
    def start(cls, *arguments: Any) -> Iterator["_Trainer"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            yield cls(worker, *arguments)


_step: Callable[[], float]  # In a trainer's process.


def _prepare(
    name: str, settings: Settings, layout: str, address: str | None
) -> tuple[int, int, list[float]]:
    """Returns the process's id, its memory before the model, and the first two steps' losses."""
    global _step
    idle_mib = _peak_mib("self")
    torch.manual_seed(0)
    # Dropout is off, since a GPU would draw other masks than the CPU.
    options = {"dropout": 0.0} if name == "mobilenet_v2" and settings.device == "gpu" else {}
    model = torchvision.models.get_model(name, **options)
    images, labels = torch.randn(BATCH), torch.randint(1000, BATCH[:1])
    if address is None:
        configure_torch(settings.threads)
        device, optim = settings.torch_device, torch.optim
        model.to(device, memory_format=_LAYOUTS[layout])
        images, labels = images.to(device, memory_format=_LAYOUTS[layout]), labels.to(device)
    else:
        configure_torch(1)  # Idle threads would spin on the cores that the server needs.
        optim = opwire.torch.optim  # type: ignore[misc]
        model = opwire.torch.remote(model, opwire.Client(address), device=settings.device)
    optimizer = optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        # The loss is on the CPU by now, so reading it would not wait for the backward pass.
        if address is not None:
            opwire.torch.synchronize()
        return loss.item()

    _step = step
    return os.getpid(), idle_mib, [step(), step()]


def _time_steps() -> float:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        _step()
        times.append(time.perf_counter() - start)
    return min(times)
