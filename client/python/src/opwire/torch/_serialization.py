"""Printing device tensors, and copying, saving and loading their storages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from opwire.torch import _backend, _transfer
from opwire.torch._lazy.values import CPU, Storage

# Before PyTorch's own handler for a renamed device.
_PRIORITY = 9
_MAX_PRINTED_BYTES = 4 << 20


def _is_on_device(storage: Any) -> bool:
    return bool(storage.device.type == _backend.NAME)


def _clone_storage(handle: Any) -> UntypedStorage:
    value = handle.state.value
    if value is None:
        return _backend.make_storage(Storage(handle.state.nbytes))
    return _backend.make_view(handle, value.layout).clone().untyped_storage()


def _write_storage(handle: Any, *args: Any) -> Any:
    return handle.cpu()._write_file(*args)


def _load_storage(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != _backend.NAME:
        return None
    elements = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
    return _transfer.upload(elements).untyped_storage()


def _override(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(UntypedStorage, name)

    @functools.wraps(original)
    def method(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (replacement if _is_on_device(storage) else original)(storage, *args, **kwargs)

    setattr(UntypedStorage, name, method)


def _print_from_host() -> None:
    """PyTorch's formatter reads a tensor in dozens of pieces."""
    format_elements: Any = torch._tensor_str._tensor_str

    def format_copy(tensor: torch.Tensor, *args: Any) -> Any:
        is_copied = type(tensor.data) is torch.Tensor and tensor.nbytes <= _MAX_PRINTED_BYTES
        return format_elements(tensor.cpu() if is_copied else tensor, *args)

    def format_any(tensor: torch.Tensor, *args: Any) -> Any:
        return (format_copy if _transfer.is_on_device(tensor) else format_elements)(tensor, *args)

    torch._tensor_str._tensor_str = format_any


def register_serialization() -> None:
    _print_from_host()
    _override("clone", _clone_storage)
    _override("_write_file", _write_storage)
    # Saved as a CPU storage, so that a file loads without opwire.
    torch.serialization.register_package(
        _PRIORITY, lambda storage: "cpu" if _is_on_device(storage) else None, _load_storage
    )
