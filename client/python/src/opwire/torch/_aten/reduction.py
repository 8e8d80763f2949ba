"""Reductions, running sums and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch

from opwire.torch._aten.symbols import Number, Symbol, UnsupportedError, emit, emit_node, where
from opwire.torch._aten.table import Meta, aten, lowers

Axes: TypeAlias = int | Sequence[int] | None


def list_axes(x: Symbol, axes: Axes) -> list[int]:
    """None and an empty list stand for all."""
    if isinstance(axes, int):
        axes = [axes]
    return sorted(map(x.wrap_axis, axes)) if axes else list(range(x.rank))


def lower_total(
    op: str, out: Meta, x: Symbol, axes: Axes = None, _: bool = False, dtype: object = None
) -> Symbol:
    x = x.cast(out.dtype) if out.dtype != torch.int64 or x.is_float else x
    return x.reduce(op, list_axes(x, axes), x.dtype if x.is_float else torch.int64)


lowers(aten.sum)(partial(lower_total, "sum"))
lowers(aten.mean)(partial(lower_total, "mean"))
lowers(aten.prod)(partial(lower_total, "prod"))


def lower_extreme(op: str, _: Meta, x: Symbol, axes: Axes = None, __: bool = False) -> Symbol:
    if not x.element_count:
        raise UnsupportedError
    return x.reduce(op, list_axes(x, axes))


def lower_arg_extreme(
    op: str, _: Meta, x: Symbol, axis: int | None = None, __: bool = False
) -> Symbol:
    if axis is None or not x.rank:
        return emit(op, [x], [], torch.int64)
    shape = [1 if each == x.wrap_axis(axis) else size for each, size in enumerate(x.shape)]
    return emit(op, [x], shape, torch.int64, axis=axis, keepdim=True)


def lower_extreme_with_index(
    op: str, out: Meta, x: Symbol, axis: int, _: bool = False
) -> tuple[Symbol, Symbol]:
    return lower_extreme(op, out, x, axis), lower_arg_extreme(f"arg{op}", out, x, axis)


for _op in ("max", "min"):
    lowers(getattr(aten, f"a{_op}"), getattr(aten, _op).default)(partial(lower_extreme, _op))
    lowers(getattr(aten, _op).dim)(partial(lower_extreme_with_index, _op))
    lowers(getattr(aten, f"arg{_op}"))(partial(lower_arg_extreme, f"arg{_op}"))


def lower_quantifier(op: str, _: Meta, x: Symbol, axes: Axes = None, __: bool = False) -> Symbol:
    return x.reduce(op, [] if axes == [] else list_axes(x, axes), torch.bool)


lowers(aten.any)(partial(lower_quantifier, "any"))
lowers(aten.all)(partial(lower_quantifier, "all"))


@lowers(aten.linalg_vector_norm)
def lower_vector_norm(
    out: Meta,
    x: Symbol,
    order: Number = 2,
    axes: Axes = None,
    _: bool = False,
    dtype: object = None,
) -> Symbol:
    x, reduced = x.cast(out.dtype).widen(), list_axes(x, axes)
    if order == 2:
        return (x * x).reduce("sum", reduced).apply("sqrt")
    magnitude = x.apply("abs")
    if math.isinf(order):
        return lower_extreme("max" if order > 0 else "min", out, magnitude, axes)
    if order in (0, 1):
        terms = magnitude if order else x.compare("not_equal", 0).cast(x.dtype)
        return terms.reduce("sum", reduced)
    return magnitude.combine("pow", order).reduce("sum", reduced).combine("pow", 1 / order)


@lowers(aten.var_mean)
def lower_var_mean(
    _: Meta, x: Symbol, axes: Axes = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Symbol, Symbol]:
    x, reduced = x.widen(), list_axes(x, axes)
    mean = x.reduce("mean", reduced)
    count = math.prod(x.shape[axis] for axis in reduced if x.rank)
    centred = x - mean
    divisor = max(count - (1 if correction is None else correction), 0)
    return (centred * centred).reduce("sum", reduced) / divisor, mean


lowers(aten.var)(lambda *args, **kwargs: lower_var_mean(*args, **kwargs)[0])
lowers(aten.std)(lambda *args, **kwargs: lower_var_mean(*args, **kwargs)[0].apply("sqrt"))


@lowers(aten.cumsum)
def lower_cumsum(out: Meta, x: Symbol, axis: int, dtype: object = None) -> Symbol:
    x = x.cast(out.dtype)
    return emit("cumsum", [x], x.shape, x.dtype if x.is_float else torch.int64, axis=axis)


@lowers(aten.sort.stable)
def lower_sort(
    out: Meta, x: Symbol, stable: bool | None, dim: int = -1, descending: bool = False
) -> list[Symbol]:
    outputs = [(each.shape, each.dtype) for each in out]
    return emit_node("sort", [x], outputs, {"axis": dim, "descending": descending})


@lowers(aten.topk)
def lower_topk(
    out: Meta, x: Symbol, k: int, axis: int = -1, largest: bool = True, _: bool = True
) -> list[Symbol]:
    outputs = [(each.shape, each.dtype) for each in out]
    return emit_node("topk", [x], outputs, {"k": max(k, 1), "axis": axis, "largest": largest})


@lowers(aten.nansum)
def lower_nansum(
    out: Meta, x: Symbol, axes: Axes = None, _: bool = False, dtype: object = None
) -> Symbol:
    return lower_total("sum", out, where(x.compare("equal", x), x, 0), axes)
