"""Registers the device's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from opwire.torch import _backend, _transfer
from opwire.torch._aten.table import LOWERINGS, aten
from opwire.torch._backend import Op
from opwire.torch._decompositions.selection import expand_masks
from opwire.torch._decompositions.table import DECOMPOSITIONS
from opwire.torch._dispatch import follows_meta_strides, make_kernel
from opwire.torch._fallback import list_tensors, run_fallback, run_on_cpu, run_on_host
from opwire.torch._generator import uses_cpu_generator

Kernel = Callable[..., Any]

# A view is only sizes and strides, so the CPU's kernels serve.
_VIEW_OPS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
)
# These take every type, whatever `cpu_fallback` is.
_COPY_OPS = (aten.copy_.default, aten._to_copy.default, aten.clone.default)


def _copy(record_copy: Kernel, target: Tensor, source: Any, _: bool = False) -> Any:
    if not _transfer.is_on_device(target):
        return target.copy_(_transfer.download([source])[0])
    if isinstance(source, Tensor) and not _transfer.is_on_device(source):
        if _transfer.write_from_host(target, source):
            return target
        source = _transfer.upload(source.to("cpu", target.dtype))
    if _transfer.is_served(target) and _transfer.is_served(source):
        return record_copy(target, source)
    return run_on_host(aten.copy_.default, target, source)


def _convert(record_conversion: Kernel, x: Tensor, **options: Any) -> Any:
    device = options.get("device") or x.device
    options |= {"non_blocking": False, "pin_memory": False}
    is_moved = not _transfer.is_on_device(x) or device.type != _backend.NAME or device.index
    if not is_moved and _transfer.is_served(x) and options.get("layout") in (None, torch.strided):
        return record_conversion(x, **options)
    del options["non_blocking"]
    options["memory_format"] = options.get("memory_format") or torch.preserve_format
    return torch.empty_like(x, **options).copy_(x)


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)


def _index(record_index: Kernel, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not _transfer.is_on_device(x):
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    return record_index(x, expand_masks(x, indices) if _has_mask(indices) else indices)


def _put(
    record_put: Kernel, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *options: bool
) -> Any:
    mask = indices[0]
    is_fill = len(indices) == 1 and not values.dim() and not any(options[:1])
    # Filling needs no count of the true elements, and so no round trip.
    if (
        is_fill
        and mask is not None
        and (mask.dtype, mask.shape) == (torch.bool, x.shape[: mask.dim()])
    ):
        mask = mask.to(x.device).reshape((*mask.shape, *[1] * (x.dim() - mask.dim())))
        return x.masked_fill_(mask, values)
    return record_put(
        x, expand_masks(x, indices) if _has_mask(indices) else indices, values, *options
    )


def _draw(op: Op, record_draw: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not uses_cpu_generator.get():
        return record_draw(x, *args, **kwargs)
    noise = torch.empty_like(x, device="cpu")
    if op is not aten.native_dropout.default:
        arguments = [each.cpu() if isinstance(each, Tensor) else each for each in args]
        return x.copy_(op(noise, *arguments, **kwargs))
    probability, is_training = args
    if is_training is False:
        return record_draw(x, *args)
    mask = _transfer.upload(noise.bernoulli_(1 - probability).bool())
    return aten.native_dropout_backward(x, mask, 1 / (1 - probability)), mask


def _convolve(record_convolution: Kernel, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """A channel-last operand gives a channel-last result, which the op's meta function omits."""
    y = record_convolution(x, weight, *options)
    if not follows_meta_strides.get() and not (x.is_contiguous() and weight.is_contiguous()):
        for layout in map(suggest_memory_format, (x, weight)):
            y = y if layout == torch.contiguous_format else y.contiguous(memory_format=layout)
    return y


def _draw_indirectly(op: Op, *args: Any, **kwargs: Any) -> Any:
    return (run_on_host if uses_cpu_generator.get() else run_fallback)(op, *args, **kwargs)


def _run_unsupported(op: Op, *args: Any, **kwargs: Any) -> Any:
    if op._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu:
        return run_on_host(op, *args, **kwargs)
    if _transfer.retype_storages(
        list(filter(_transfer.is_on_device, list_tensors((args, kwargs))))
    ):
        return op(*args, **kwargs)
    return (run_on_host if op in _COPY_OPS else run_fallback)(op, *args, **kwargs)


def _set_whole_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return _transfer.set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_like(tensor: Tensor, source: Tensor) -> Tensor:
    offset = int(source.storage_offset())
    return _transfer.set_storage(
        tensor, source.untyped_storage(), offset, source.shape, source.stride()
    )


def _can_share_data(a: Tensor, b: Tensor) -> bool:
    """Lets `parameter.data = ...` change a device, so that `Module.to` keeps each parameter."""
    return all(
        tensor.layout == torch.strided and not tensor.is_meta and type(tensor.data) is Tensor
        for tensor in (a, b)
    )


def _pin_memory(x: Tensor, _: torch.device | None = None) -> Tensor:
    """PyTorch now takes opwire for its accelerator, which has no pinned memory."""
    if not torch.cuda.is_available():
        return x.clone()
    host = torch.empty_like(x, device="cuda").to("cpu", non_blocking=True)
    return host.copy_(x)


def register_kernels() -> None:
    kernels: dict[Op, Kernel] = {
        op: make_kernel(op, lowering, _run_unsupported) for op, lowering in LOWERINGS.items()
    }
    for op, kernel in kernels.items():
        if torch.Tag.nondeterministic_seeded in op.tags and op.namespace == "aten":
            kernels[op] = functools.partial(_draw, op, kernel)
    wrappers: dict[Op, Kernel] = {
        aten.copy_.default: _copy,
        aten._to_copy.default: _convert,
        aten.convolution.default: _convolve,
        aten.index.Tensor: _index,
        aten._index_put_impl_.default: _put,
    }
    kernels |= {op: functools.partial(wrapper, kernels[op]) for op, wrapper in wrappers.items()}
    for op in DECOMPOSITIONS:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        kernels.setdefault(
            op, functools.partial(_draw_indirectly if is_random else run_fallback, op)
        )
    kernels |= {op: functools.partial(_backend.call_cpu_kernel, op) for op in _VIEW_OPS}
    kernels |= {
        aten.empty.memory_format: _transfer.make_empty,
        aten.empty_strided.default: _transfer.make_empty_strided,
        aten.resize_.default: _transfer.resize,
        aten.set_.default: lambda tensor: _set_like(tensor, tensor.new_empty(0)),
        aten.set_.source_Tensor: _set_like,
        aten.set_.source_Storage: _set_whole_storage,
        aten.set_.source_Storage_storage_offset: _transfer.set_storage,
        aten._local_scalar_dense.default: _transfer.read_item,
        aten.kaiser_window.beta: functools.partial(run_on_cpu, aten.kaiser_window.beta),
        aten.record_stream.default: lambda *_: None,
    }
    for op, kernel in kernels.items():
        _backend.register_kernel(op, kernel)
    _backend.register_kernel(
        aten._has_compatible_shallow_copy_type.default,
        _can_share_data,
        _backend.KEY,
        f"Autograd{_backend.KEY}",
    )
    _backend.register_kernel(aten._pin_memory.default, _pin_memory, "CPU")
    _backend.register_fallback(run_fallback)
