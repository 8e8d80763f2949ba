"""Every use of PyTorch's private interfaces for devices."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import backend_registration

from opwire.torch._lazy.values import Layout, Storage

NAME = "opwire"
KEY = "PrivateUse1"
Op: TypeAlias = Any
"""An overload of an operator, such as `torch.ops.aten.add.Tensor`."""

_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
_create_empty_tensor = _C._acc.create_empty_tensor
_create_storage = _C._construct_storage_from_data_pointer
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
# Libraries compare addresses to find tensors that share memory. These are never mapped.
_FIRST_ADDRESS = 1 << 62
_address_offset = 0
_libraries: dict[str, torch.library.Library] = {}
_backward = threading.local()


class _DeviceGuard(_C._acc.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        # The engine calls this while an exception from backward() is pending, and aborts the
        # process if it returns with one. A call through ctypes raises it, and so clears it.
        try:
            ctypes.pythonapi.PyErr_Occurred()
        except BaseException as error:
            _backward.error = error
        return _DEVICE_TYPE


def register_device(module: Any) -> torch.device:
    backend_registration._setup_privateuseone_for_python_backend(
        NAME, module, device_guard=_DeviceGuard()
    )
    global DEVICE
    DEVICE = torch.device(NAME, 0)
    return DEVICE


DEVICE: torch.device


def wrap_backward(get_context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Runs every backward pass within `get_context()`."""
    run_backward = torch.autograd.graph._engine_run_backward

    def run_in_context(*args: Any, **kwargs: Any) -> Any:
        try:
            with get_context():
                return run_backward(*args, **kwargs)
        except SystemError:
            if (error := vars(_backward).pop("error", None)) is None:
                raise
            raise error from error.__cause__

    for module in (torch.autograd, torch.autograd.graph):
        module._engine_run_backward = run_in_context  # type: ignore[attr-defined]


def register_kernel(op: Op, kernel: Callable[..., Any], *keys: str) -> None:
    namespace = op.namespace
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    for key in keys or (KEY,):
        _libraries[namespace].impl(op, kernel, key)


def register_fallback(kernel: Callable[..., Any], key: str = KEY) -> None:
    _libraries.setdefault("_", torch.library.Library("_", "IMPL")).fallback(kernel, key)


def call_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For an op that changes or makes only sizes and strides."""
    return op._handle.redispatch_boxed(_CPU_KEYS, *args, **kwargs)


def exclude_key(key: str) -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = _C._ExcludeDispatchKeyGuard(
        _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    )
    return guard


def is_dispatched(op: Op) -> bool:
    """False for the overloads that only TorchScript has."""
    return bool(_C._dispatch_has_kernel(op.name()))


def route_accelerator_calls(synchronize: Callable[[], None]) -> None:
    """These need an allocator and streams, which a device in Python cannot register."""

    def synchronize_devices(_: Any = None) -> None:
        synchronize()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    torch.accelerator.synchronize = synchronize_devices
    torch.accelerator.empty_cache = torch.cuda.empty_cache


def _reserve_addresses(nbytes: int) -> Any:
    global _address_offset
    offset = _address_offset
    _address_offset = (offset + (nbytes | 255) + 1) % _FIRST_ADDRESS
    return _create_storage(_FIRST_ADDRESS + offset, DEVICE, nbytes)


def make_storage(storage: Storage) -> torch.UntypedStorage:
    handle: Any = _reserve_addresses(storage.nbytes)
    handle.state = storage
    result: torch.UntypedStorage = handle
    return result


def resize_storage(handle: Any, nbytes: int) -> None:
    _swap_memory(handle, nbytes)
    handle.state.nbytes = nbytes


def _swap_memory(handle: Any, nbytes: int) -> None:
    # PyTorch swaps only with an empty storage, or one of the same size.
    handle._swap_data_ptr_(_create_storage(0, DEVICE, 0))
    handle._swap_data_ptr_(_reserve_addresses(nbytes))


def make_contiguous_tensor(
    storage: Storage, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    tensor = _create_empty_tensor(shape, dtype)
    handle = tensor.untyped_storage()
    handle._swap_data_ptr_(_reserve_addresses(storage.nbytes))
    handle.state = storage
    result: torch.Tensor = tensor
    return result


def make_view(handle: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    tensor: torch.Tensor = _create_empty_tensor((), layout.dtype)
    _set_storage(_CPU_KEYS, tensor, handle, layout.offset, layout.shape, layout.strides)
    return tensor


def get_storage(tensor: torch.Tensor) -> Storage:
    storage: Storage = tensor.untyped_storage().state  # type: ignore[attr-defined]
    return storage


def copy_math_bits(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Gives `target` the lazy conjugation and negation of `source`."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())
    return target
