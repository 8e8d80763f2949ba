"""Makes device tensors, resizes them, and moves elements between them and this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opwire.torch import _backend
from opwire.torch._aten.table import aten
from opwire.torch._lazy.recorder import recorder
from opwire.torch._lazy.values import (
    CPU,
    TYPE_NAMES,
    Layout,
    Storage,
    Value,
    build_host_storage,
    copy_host_tensor,
    snapshot_tensor,
    view_host_storage,
)


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == _backend.NAME


def has_failed(tensor: Any) -> bool:
    value = _backend.get_storage(tensor).value if is_on_device(tensor) else None
    return value is not None and value.error is not None


def wrap_storage(storage: Storage, layout: Layout) -> Tensor:
    return _backend.make_view(_backend.make_storage(storage), layout)


def wrap_value(value: Value) -> Tensor:
    return wrap_storage(Storage(value.layout.nbytes, value), value.layout)


def upload(tensor: Tensor) -> Tensor:
    """A copy on the device. The bytes travel with the first request that needs them."""
    value = snapshot_tensor(tensor)
    with recorder.lock:
        recorder.get_trace().upload_bytes += value.layout.nbytes
    return wrap_value(value)


def _read_values(storages: Sequence[Storage]) -> list[tuple[Tensor | None, Layout | None]]:
    with recorder.lock:
        hosts = iter(recorder.read([each.value for each in storages if each.value is not None]))
        return [(None if each.value is None else next(hosts), each.layout) for each in storages]


def read_storages(storages: Sequence[Storage]) -> list[torch.UntypedStorage]:
    """Copies in this process, in one round trip."""
    pairs = zip(storages, _read_values(storages), strict=True)
    return [build_host_storage(*contents, storage.nbytes) for storage, contents in pairs]


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The elements of device tensors, in one round trip. The caller must not change them."""
    sources = [_narrow_storage(tensor) for tensor in tensors]
    storages = [_backend.get_storage(source) for source in sources]
    results = []
    for source, storage, (host, base) in zip(
        sources, storages, _read_values(storages), strict=True
    ):
        view = Layout.of(source)
        if host is None or base != view:
            host = view_host_storage(build_host_storage(host, base, storage.nbytes), view)
        results.append(_backend.copy_math_bits(source, host.detach()))
    return results


def _narrow_storage(tensor: Tensor) -> Tensor:
    """A view of a small part of a storage is copied on the server, so that only it travels."""
    storage = _backend.get_storage(tensor)
    value = storage.value
    if value is None or value.host is not None or value.compute_locally is not None:
        return tensor
    is_part = value.layout.dtype == tensor.dtype and 2 * tensor.nbytes <= storage.nbytes
    return tensor.detach().clone() if is_part and not tensor.is_neg() else tensor


def write_from_host(target: Tensor, source: Tensor) -> bool:
    """Returns False, having done nothing, unless `target` is the whole of its storage."""
    storage, layout = _backend.get_storage(target), Layout.of(target)
    if not layout.covers(storage.nbytes) or target.is_conj() or target.is_neg():
        return False
    host = torch.empty(layout.shape, dtype=layout.dtype, device=CPU).copy_(source.detach())
    with recorder.lock:
        recorder.get_trace().upload_bytes += storage.nbytes
        storage.assign(Value.from_host(host, layout))
    return True


def write_storage(storage: Storage, host: torch.UntypedStorage, dtype: torch.dtype) -> None:
    """Replaces a storage's value, which keeps its layout if it has one of that type."""
    layout = storage.layout
    if layout is None or layout.dtype != dtype:
        dtype = dtype if storage.nbytes % dtype.itemsize == 0 else torch.uint8
        layout = Layout.make_contiguous([storage.nbytes // dtype.itemsize], dtype)
    storage.assign(Value.from_host(copy_host_tensor(view_host_storage(host, layout)), layout))


def retype_storages(tensors: Sequence[Tensor]) -> bool:
    """Gives values in this process the type of their views, as after `torch.load`.

    Returns whether there were any, and every view now has the type of its value.
    """

    def is_mismatched(tensor: Tensor) -> bool:
        value = _backend.get_storage(tensor).value
        return value is not None and value.layout.dtype != tensor.dtype

    mismatched = list(filter(is_mismatched, tensors))
    for tensor in mismatched:
        storage = _backend.get_storage(tensor)
        if storage.value is not None and storage.value.host is not None:
            write_storage(storage, read_storages([storage])[0], tensor.dtype)
    return bool(mismatched) and not any(map(is_mismatched, tensors))


def _check_options(layout: torch.layout | None, device: torch.device | None) -> None:
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the opwire device has only strided tensors, not {layout}")
    if device is not None and device.index:
        raise RuntimeError(f"there is no device {device}; choose a GPU with opwire.torch.connect()")


def make_empty_strided(
    shape: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> Tensor:
    _check_options(layout, device)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    view = Layout(tuple(shape), tuple(strides), 0, dtype or torch.get_default_dtype())
    return wrap_storage(Storage(view.compute_storage_bytes()), view)


def _compute_strides(shape: Sequence[int], memory_format: torch.memory_format | None) -> Any:
    if memory_format in (None, torch.contiguous_format):
        return Layout.make_contiguous(shape, torch.uint8).strides
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def make_empty(
    shape: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any
) -> Tensor:
    return make_empty_strided(shape, _compute_strides(shape, memory_format), **options)


def _grow_storage(handle: Any, nbytes: int) -> None:
    storage = handle.state
    old = storage.value
    if nbytes <= storage.nbytes:
        return
    if old is None or not storage.nbytes:
        _backend.resize_storage(handle, nbytes)
        storage.value = None
        return
    dtype = old.layout.dtype if nbytes % old.layout.dtype.itemsize == 0 else torch.uint8
    flat = Layout.make_contiguous([storage.nbytes // dtype.itemsize], dtype)
    contents = _backend.make_view(handle, flat).clone()
    _backend.resize_storage(handle, nbytes)
    storage.value = None
    _backend.make_view(handle, flat).copy_(contents)


def set_storage(
    tensor: Tensor, handle: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    if not hasattr(handle, "state"):
        raise RuntimeError(f"a tensor on {tensor.device} cannot take a storage on {handle.device}")
    strides = strides or _compute_strides(shape, None)
    layout = Layout(tuple(shape), tuple(strides), offset, tensor.dtype)
    _grow_storage(handle, layout.compute_storage_bytes())
    op = aten.set_.source_Storage_storage_offset
    _backend.call_cpu_kernel(op, tensor, handle, offset, shape, strides)
    return tensor


def resize(
    tensor: Tensor, shape: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> Tensor:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    strides = _compute_strides(shape, memory_format)
    offset = int(tensor.storage_offset())
    return set_storage(tensor, tensor.untyped_storage(), offset, shape, strides)


def read_item(tensor: Tensor) -> Any:
    return download([tensor])[0].item()


def is_served(tensor: Tensor) -> bool:
    return tensor.dtype in TYPE_NAMES and not tensor.is_neg()
