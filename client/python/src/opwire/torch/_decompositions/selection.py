"""Selecting by masks, whose result's size depends on the data, and scattering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opwire.torch._aten.fused import ops
from opwire.torch._aten.table import aten
from opwire.torch._decompositions.table import decomposes


def find_true_offsets(mask: Tensor, count: int | None = None) -> Tensor:
    """Without `count` it reads that, which is all that leaves the server."""
    flat = mask.reshape(-1).bool()
    count = int(flat.sum()) if count is None else count
    # Every other element is written to one spare position.
    positions = torch.where(flat, flat.cumsum(0) - 1, count).clamp(max=count)
    offsets = torch.arange(len(flat), device=mask.device)
    return offsets.new_zeros(count + 1).index_put_((positions,), offsets)[:count]


@decomposes(aten.nonzero)
def find_nonzero(x: Tensor, count: int | None = None) -> Tensor:
    offsets = find_true_offsets(x, count)
    if x.dim() <= 1:
        return offsets.unsqueeze(1)[:, : x.dim()]
    strides = [max(math.prod(x.shape[axis + 1 :]), 1) for axis in range(x.dim())]
    columns = [
        offsets // stride % max(size, 1) for stride, size in zip(strides, x.shape, strict=True)
    ]
    return torch.stack(columns, 1)


@decomposes(aten.masked_select)
def select_masked(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[find_true_offsets(mask)]


@decomposes(aten.masked_scatter_)
def scatter_masked(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand_as(x)
    if not source.numel():
        return x
    positions = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return x.copy_(torch.where(mask, source.reshape(-1)[positions].view(x.shape), x))


def expand_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replaces each mask with the indices of its true elements."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            expanded.append(index)
            continue
        axis = len(expanded)
        if index.shape != x.shape[axis : axis + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {axis}"
            )
        expanded += index.nonzero().unbind(1)
    return expanded


@decomposes(aten.nonzero_static)
def find_first_nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    is_found = torch.arange(size, device=x.device).unsqueeze(1) < x.count_nonzero()
    return torch.where(is_found, find_nonzero(x, size), fill_value)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_indices(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    total = int(counts.sum()) if output_size is None else output_size
    ends: Tensor = ops.check(counts, (counts >= 0).all(), "repeats can not be negative").cumsum(0)
    steps = ends.new_zeros(total + 1).index_put_((ends,), torch.ones_like(ends), accumulate=True)
    return steps[:total].cumsum(0).to(counts.dtype)


@decomposes(aten.bincount)
def count_bins(x: Tensor, weights: Tensor | None = None, min_length: int = 0) -> Tensor:
    size = max(int(x.max()) + 1 if x.numel() else 0, min_length)
    if weights is None or not x.numel():
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add_(0, x.long(), weights)


@decomposes(aten.put_)
def put_flat(x: Tensor, indices: Tensor, values: Tensor, accumulates: bool = False) -> Tensor:
    flat = x.reshape(-1).index_put((indices.reshape(-1),), values.reshape(-1), accumulates)
    return x.copy_(flat.view(x.shape))


@decomposes(aten.scatter_reduce)
def scatter_and_reduce(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, kind: str, *, include_self: bool = True
) -> Any:
    if kind == "prod" or (x.dtype is torch.bool and kind == "mean"):
        return NotImplemented
    if not indices.numel():
        return x
    source = source[tuple(map(slice, indices.shape))] if source.dim() == indices.dim() else source
    source = source.reshape(indices.shape)
    if kind == "amin" and x.is_floating_point():
        return -scatter_and_reduce(-x, axis, indices, -source, "amax", include_self=include_self)
    if kind in ("amax", "amin"):
        # Of the values that share an index, the last one is stored.
        ordered, order = source.sort(axis, descending=kind == "amin")
        extremes = x.scatter(axis, indices.gather(axis, order), ordered)
        combine = torch.maximum if kind == "amax" else torch.minimum
        return combine(x, extremes) if include_self else extremes
    total = (x if include_self else x.scatter(axis, indices, 0)).scatter_add(axis, indices, source)
    if kind == "sum":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.int64)
    counts = counts.scatter_add(axis, indices, torch.ones_like(indices, dtype=torch.int64))
    return total.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")


@decomposes(aten.index_reduce)
def reduce_at_indices(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, kind: str, *, include_self: bool = True
) -> Any:
    shape = [-1 if each == axis % source.dim() else 1 for each in range(source.dim())]
    indices = indices.reshape(shape).expand(source.shape)
    return scatter_and_reduce(x, axis, indices, source, kind, include_self=include_self)


@decomposes(aten.histc)
def count_in_bins(x: Tensor, bin_count: int = 100, low: float = 0, high: float = 0) -> Any:
    if low >= high or bin_count < 1:
        return NotImplemented
    values = x.reshape(-1).to(torch.promote_types(x.dtype, torch.float32))
    bins = ((values - low) * bin_count / (high - low)).long().clamp(0, bin_count - 1)
    is_inside = (values >= low) & (values <= high)
    return bins.new_zeros(bin_count).index_add_(0, bins, is_inside.long()).to(x.dtype)
