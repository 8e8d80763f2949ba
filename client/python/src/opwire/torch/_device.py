"""Registers the device, and holds what PyTorch expects of `torch.opwire`."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opwire.torch import _backend
from opwire.torch._autocast import register_autocast
from opwire.torch._compile import compile_graph
from opwire.torch._composites import register_composites
from opwire.torch._generator import generator, uses_cpu_generator
from opwire.torch._kernels import register_kernels
from opwire.torch._lazy.recorder import recorder
from opwire.torch._libraries import register_with_kernels
from opwire.torch._serialization import register_serialization
from opwire.torch._transfer import has_failed


class DeviceModule(types.ModuleType):
    """There is one device, whichever server and GPU stand behind it."""

    def is_available(self) -> bool:
        """False until it is used, so that code that looks for an accelerator does not take it."""
        return recorder.is_used or torch.cuda.is_available()

    def is_initialized(self) -> bool:
        return recorder.is_used

    @property
    def _initialized(self) -> bool:
        """Checkpointing saves the generator's state only if this is set."""
        return recorder.is_used

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, _: Any) -> None:
        pass

    def device(self, _: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self, _: Any = None) -> None:
        recorder.synchronize()

    def empty_cache(self) -> None:
        pass

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed_all(self, seed: int) -> None:
        with recorder.lock:
            generator.reseed(seed)

    manual_seed = manual_seed_all

    def initial_seed(self) -> int:
        return generator.seed % (1 << 64)

    def get_rng_state(self, _: Any = None) -> torch.Tensor:
        with recorder.lock:
            return generator.get_state()

    def set_rng_state(self, state: torch.Tensor, _: Any = None) -> None:
        with recorder.lock:
            generator.set_state(state)


@contextlib.contextmanager
def _prepare_backward() -> Iterator[None]:
    """Autograd's device thread would split a step over two traces, and lose its exceptions."""
    if not recorder.is_used:
        yield
        return
    token = uses_cpu_generator.set(uses_cpu_generator.get())
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        uses_cpu_generator.reset(token)


def _drop_failed_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """State that a failed first step made has no earlier value, so it is made again."""
    if recorder.failure_count and not torch.compiler.is_compiling():
        for parameter, state in list(optimizer.state.items()):
            if isinstance(state, dict) and any(map(has_failed, state.values())):
                del optimizer.state[parameter]


def _send_step(*_: Any) -> None:
    if recorder.is_used and not torch.compiler.is_compiling():
        recorder.flush()


def register() -> None:
    _backend.register_device(DeviceModule(f"torch.{_backend.NAME}"))
    _backend.wrap_backward(_prepare_backward)
    _backend.route_accelerator_calls(recorder.synchronize)
    register_kernels()
    register_composites()
    register_autocast()
    register_serialization()
    register_optimizer_step_post_hook(_send_step)
    register_optimizer_step_pre_hook(_drop_failed_state)
    torch._dynamo.register_backend(compile_graph, name=_backend.NAME)
    register_with_kernels()
