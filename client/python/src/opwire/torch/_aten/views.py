"""Reads and writes a strided view of a storage's value, by reshaping, slicing and transposing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from opwire.torch._aten.symbols import MAX_RANK, Symbol, UnsupportedError, arange, emit, full
from opwire.torch._lazy.values import Layout


class _Slice(NamedTuple):
    """The view's elements, in storage order, as a slice of the storage under some shape."""

    source_shape: list[int]
    shape: list[int]
    attrs: dict[str, Any]

    def read(self, elements: Symbol) -> Symbol:
        source = elements.reshape(self.source_shape)
        if self.shape == self.source_shape:
            return source
        return emit("slice", [source], self.shape, source.dtype, **self.attrs)

    def write(self, elements: Symbol, values: Symbol) -> Symbol:
        source = elements.reshape(self.source_shape)
        return source.apply("slice_scatter", values.reshape(self.shape), **self.attrs)


def _find_slice(element_count: int, offset: int, axes: list[tuple[int, int]]) -> _Slice | None:
    """`axes` are sizes and strides, from the largest stride down."""
    source_shape, shape, starts, ends, steps = [], [], [], [], []
    outer_unit = element_count
    for size, stride in [*axes, (1, 1)]:
        unit = math.gcd(stride, outer_unit)
        extent, step = outer_unit // unit, stride // unit
        start, outer_unit = offset // unit % extent, unit
        if start + (size - 1) * step >= extent:
            return None
        if extent > 1:
            source_shape.append(extent)
            shape.append(size)
            starts.append(start)
            ends.append(start + (size - 1) * step + 1)
            steps.append(step)
    attrs = {"starts": starts, "ends": ends, "strides": steps}
    return _Slice(source_shape, shape, attrs) if len(shape) <= MAX_RANK else None


def _order_axes(layout: Layout) -> list[int]:
    """Those that address more than one element, from the largest stride down."""
    axes = [axis for axis, (size, stride) in enumerate(layout.zip_axes()) if size > 1 and stride]
    return sorted(axes, key=lambda axis: -layout.strides[axis])


def _to_storage_order(value: Symbol, layout: Layout) -> Symbol:
    order = _order_axes(layout)
    kept = sorted(order)
    squeezed = value.reshape([layout.shape[axis] for axis in kept])
    return squeezed.transpose([kept.index(axis) for axis in order])


def _find_permutation(base: Layout, view: Layout) -> list[int] | None:
    unused = {
        axis: (size, stride if size > 1 else 0)
        for axis, (size, stride) in enumerate(base.zip_axes())
    }
    order = []
    for size, stride in view.zip_axes():
        matches = [axis for axis, key in unused.items() if key == (size, stride if size > 1 else 0)]
        if not matches:
            return None
        order.append(matches[0])
        del unused[matches[0]]
    return None if unused else order


def _compute_offsets(offset: int, axes: list[tuple[int, int]]) -> Symbol:
    offsets = full([1], offset, torch.int64)
    for size, stride in axes:
        count = offsets.element_count
        offsets = (offsets.reshape([count, 1]) + arange(size, stride)).reshape([count * size])
    return offsets


def read_view(value: Symbol, base: Layout, view: Layout) -> Symbol:
    """`value` holds the whole storage, whose elements lie as `base` says."""
    if 0 in view.shape:
        return full(view.shape, 0, view.dtype)
    if view.dtype != base.dtype:
        raise UnsupportedError
    if (permutation := _find_permutation(base, view)) is not None:
        return value.transpose(permutation)
    order = _order_axes(view)
    axes = [(view.shape[axis], view.strides[axis]) for axis in order]
    elements = _to_storage_order(value, base)
    if found := _find_slice(value.element_count, view.offset, axes):
        elements = found.read(elements)
    else:
        offsets = _compute_offsets(view.offset, axes)
        flat = elements.reshape([value.element_count])
        elements = emit("index", [flat, offsets], offsets.shape, value.dtype)
    elements = elements.reshape([size for size, _ in axes])
    elements = elements.transpose([order.index(axis) for axis in sorted(order)])
    unexpanded = [size if axis in order else 1 for axis, size in enumerate(view.shape)]
    return elements.reshape(unexpanded).expand(view.shape)


def write_view(value: Symbol, base: Layout, view: Layout, new: Symbol) -> tuple[Symbol, Layout]:
    """The whole storage after `new` is written to a part of it, and the layout of that value."""
    if view.dtype != base.dtype:
        raise UnsupportedError
    order = _order_axes(view)
    axes = [(view.shape[axis], view.strides[axis]) for axis in order]
    new = new.narrow([size if axis in order else 1 for axis, size in enumerate(view.shape)])
    new = _to_storage_order(new, view)
    elements = _to_storage_order(value, base)
    if found := _find_slice(value.element_count, view.offset, axes):
        elements = found.write(elements, new)
    else:
        offsets = _compute_offsets(view.offset, axes)
        flat = elements.reshape([value.element_count])
        elements = flat.apply("index_put", new.reshape(offsets.shape), offsets)
    return elements, Layout.make_contiguous(elements.shape, base.dtype)
