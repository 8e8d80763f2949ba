"""Copying, filling, joining and padding."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opwire.torch._aten.symbols import (
    Number,
    Operand,
    Shape,
    Symbol,
    UnsupportedError,
    arange,
    emit,
    emit_vjp,
    full,
    to_symbol,
    where,
)
from opwire.torch._aten.table import Meta, aten, lowers

_FIRST = -(1 << 62)


@lowers(aten.clone, aten._to_copy)
def lower_clone(_: Meta, x: Symbol, **__: Any) -> Symbol:
    return x


@lowers(aten.copy_.default)
def lower_copy(out: Meta, _: Symbol, source: Operand, __: bool = False) -> Symbol:
    return source if isinstance(source, Symbol) else full((), source, out.dtype)


@lowers(aten.fill_, lifts_floats=True)
def lower_fill(out: Meta, _: Symbol, value: Operand) -> Symbol:
    return value if isinstance(value, Symbol) else full(out.shape, value, out.dtype)


@lowers(aten.zero_)
def lower_zero(out: Meta, _: Symbol) -> Symbol:
    return full(out.shape, 0, out.dtype)


@lowers(aten.arange)
def lower_arange(out: Meta, *bounds: Number, **_: Any) -> Symbol:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if isinstance(start, int) and isinstance(step, int):
        return arange(out.numel(), step, start)
    if not out.dtype.is_floating_point:
        raise UnsupportedError
    return arange(out.numel()).cast(torch.float64) * step + start


@lowers(aten.cat)
def lower_cat(out: Meta, tensors: Sequence[Symbol], axis: int = 0) -> Symbol:
    parts = [each.cast(out.dtype) for each in tensors if each.element_count]
    return parts[0] if len(parts) == 1 else emit("concat", parts, out.shape, out.dtype, axis=axis)


@lowers(aten.flip)
def lower_flip(_: Meta, x: Symbol, axes: Sequence[int]) -> Symbol:
    if not axes or not x.rank:
        return x
    count = len(axes)
    return x.apply("slice", axes=axes, starts=[-1] * count, ends=[_FIRST] * count, strides=-1)


@lowers(aten.repeat)
def lower_repeat(_: Meta, x: Symbol, counts: Sequence[int]) -> Symbol:
    shape = [1] * (len(counts) - x.rank) + list(x.shape)
    for axis, count in enumerate(counts):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis:])
        shape[axis] *= count
        x = x.reshape([outer, 1, inner]).expand([outer, count, inner]) if count > 1 else x
    return x.reshape(shape)


def lower_triangle(op: str, _: Meta, x: Symbol, diagonal: int = 0) -> Symbol:
    rows = arange(x.shape[-2], start=diagonal).reshape([x.shape[-2], 1])
    return where(arange(x.shape[-1]).compare(op, rows), x, 0)


lowers(aten.tril)(partial(lower_triangle, "less_equal"))
lowers(aten.triu)(partial(lower_triangle, "greater_equal"))


@lowers(aten.slice_backward)
def lower_slice_backward(
    _: Meta, dy: Symbol, shape: Shape, axis: int, start: int, end: int, step: int
) -> Symbol:
    zeros = full(shape, 0, dy.dtype)
    attrs = {"axes": [axis], "starts": [start], "ends": [end], "strides": step}
    if not dy.is_float:
        return zeros.apply("slice_scatter", dy, **attrs)
    return emit_vjp("slice", [zeros], dy, **attrs)[0]


@lowers(aten.select_backward)
def lower_select_backward(out: Meta, dy: Symbol, shape: Shape, axis: int, index: int) -> Symbol:
    index %= shape[axis]
    box = [1 if each == axis % len(shape) else size for each, size in enumerate(shape)]
    return lower_slice_backward(out, dy.reshape(box), shape, axis, index, index + 1, 1)


def _list_paddings(rank: int, paddings: Sequence[int]) -> list[int]:
    """A pair for each axis, from the first on."""
    pairs = [paddings[index : index + 2] for index in range(0, len(paddings), 2)]
    return [0, 0] * (rank - len(pairs)) + [size for pair in reversed(pairs) for size in pair]


@lowers(aten.constant_pad_nd)
def lower_constant_pad(out: Meta, x: Symbol, paddings: Sequence[int], value: Number = 0) -> Symbol:
    sizes = _list_paddings(x.rank, paddings)
    if not any(sizes):
        return x
    if any(-min(sizes[2 * axis : 2 * axis + 2]) > size for axis, size in enumerate(x.shape)):
        raise UnsupportedError

    def pad(symbol: Symbol) -> Symbol:
        return emit("pad", [symbol], out.shape, symbol.dtype, paddings=sizes)

    if not value:
        return pad(x)
    return where(pad(full(x.shape, True, torch.bool)), pad(x), to_symbol(value, x.dtype))


def _get_pad_attrs(mode: str, x: Symbol, paddings: Sequence[int]) -> dict[str, Any]:
    if min(paddings) < 0:
        raise UnsupportedError
    return {"paddings": _list_paddings(x.rank, paddings), "mode": mode}


def lower_pad(mode: str, out: Meta, x: Symbol, paddings: Sequence[int]) -> Symbol:
    return emit("pad", [x], out.shape, x.dtype, **_get_pad_attrs(mode, x, paddings))


def lower_pad_backward(
    mode: str, _: Meta, dy: Symbol, x: Symbol, paddings: Sequence[int]
) -> Symbol:
    zeros = full(x.shape, 0, x.dtype)
    return emit_vjp("pad", [zeros], dy, **_get_pad_attrs(mode, x, paddings))[0]


for _rank in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
        lowers(getattr(aten, f"{_name}_pad{_rank}d"))(partial(lower_pad, _mode))
        lowers(getattr(aten, f"{_name}_pad{_rank}d_backward"))(partial(lower_pad_backward, _mode))
