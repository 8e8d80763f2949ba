"""Reading and writing by integer indices."""

from collections.abc import Sequence
from functools import partial

import torch

from opwire.torch._aten.symbols import (
    Operand,
    Symbol,
    UnsupportedError,
    broadcast_shapes,
    emit,
    emit_node,
    full,
    to_symbol,
    where,
)
from opwire.torch._aten.table import Meta, aten, lowers


def _with_axis(x: Symbol) -> Symbol:
    return x if x.rank else x.reshape([1])


def _reject_negative(indices: Symbol, size: int) -> Symbol:
    """The server's `index` counts those from the end, so they are moved out of range."""
    return where(indices < 0, size, indices.cast(torch.int64))


@lowers(aten.embedding)
def lower_embedding(out: Meta, weight: Symbol, ids: Symbol, *_: object) -> Symbol:
    return emit("embedding", [ids, weight], out.shape, out.dtype)


@lowers(aten.embedding_dense_backward)
def lower_embedding_backward(
    out: Meta, dy: Symbol, ids: Symbol, _: int, padding_index: int, scales_by_frequency: bool
) -> Symbol:
    if scales_by_frequency:
        raise UnsupportedError
    weight = full(out.shape, 0, dy.dtype)
    attrs = {"padding_idx": max(padding_index, -1)}
    return emit_node("embedding", [ids, weight, dy], [(out.shape, dy.dtype)], attrs, is_vjp=True)[0]


def _narrow_to_indices(x: Symbol, axis: int, indices: Symbol) -> Symbol:
    return x.narrow([x.shape[axis] if each == axis else n for each, n in enumerate(indices.shape)])


@lowers(aten.gather)
def lower_gather(
    _: Meta, x: Symbol, axis: int, indices: Symbol, sparse_grad: bool = False
) -> Symbol:
    x, indices = _with_axis(x), _with_axis(indices)
    axis = x.wrap_axis(axis)
    source = _narrow_to_indices(x, axis, indices)
    return emit("gather", [source, indices], indices.shape, x.dtype, axis=axis)


@lowers(aten.scatter.src, aten.scatter.value)
def lower_scatter(
    _: Meta, x: Symbol, axis: int, indices: Symbol, source: Operand, accumulates: bool = False
) -> Symbol:
    if not indices.element_count:
        return x
    x, indices = _with_axis(x), _with_axis(indices)
    axis = x.wrap_axis(axis)
    values = to_symbol(source, x.dtype)
    values = values.narrow(indices.shape) if values.rank else values
    target = _narrow_to_indices(x, axis, indices)
    result = target.apply("scatter", values, indices, axis=axis, accumulate=accumulates)
    if target is x:
        return result
    return x.apply("slice_scatter", result, starts=[0] * x.rank, ends=target.shape)


lowers(aten.scatter_add)(partial(lower_scatter, accumulates=True))


@lowers(aten.index_select)
def lower_index_select(out: Meta, x: Symbol, axis: int, indices: Symbol) -> Symbol:
    x = _with_axis(x)
    indices = _reject_negative(_with_axis(indices), x.shape[axis])
    return emit("index", [x, indices], out.shape or [1], x.dtype, axis=axis)


def _put_along_axis(x: Symbol, axis: int, indices: Symbol, values: Symbol, **attrs: bool) -> Symbol:
    x = _with_axis(x)
    indices = _reject_negative(_with_axis(indices), x.shape[axis])
    return x.apply("index_put", values, indices, axis=axis, **attrs)


@lowers(aten.index_add)
def lower_index_add(
    _: Meta, x: Symbol, axis: int, indices: Symbol, source: Symbol, alpha: Operand = 1
) -> Symbol:
    if x.dtype is torch.bool and alpha != 1:
        raise UnsupportedError
    return _put_along_axis(x, axis, indices, source * alpha, accumulate=True)


@lowers(aten.index_copy)
def lower_index_copy(_: Meta, x: Symbol, axis: int, indices: Symbol, source: Symbol) -> Symbol:
    return _put_along_axis(x, axis, indices, source)


def _gather_indexed_axes(
    x: Symbol, indices: Sequence[Symbol | None]
) -> tuple[list[int], int, list[Symbol]]:
    """An order of x's axes that joins the indexed ones, the first of those, and the indices."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    tensors = [each for each in indices if each is not None]
    if any(each.dtype not in (torch.int32, torch.int64) for each in tensors):
        raise UnsupportedError
    if axes[-1] - axes[0] + 1 == len(axes):
        return list(range(x.rank)), axes[0], tensors
    return axes + [axis for axis in range(x.rank) if axis not in axes], 0, tensors


@lowers(aten.index.Tensor)
def lower_index(out: Meta, x: Symbol, indices: Sequence[Symbol | None]) -> Symbol:
    order, axis, tensors = _gather_indexed_axes(x, indices)
    return emit("index", [x.transpose(order), *tensors], out.shape, x.dtype, axis=axis)


@lowers(aten._index_put_impl_.default)
def lower_index_put(
    _: Meta,
    x: Symbol,
    indices: Sequence[Symbol | None],
    values: Symbol,
    accumulates: bool = False,
    __: bool = False,
) -> Symbol:
    order, axis, tensors = _gather_indexed_axes(x, indices)
    x = x.transpose(order)
    index_shape = broadcast_shapes(*(each.shape for each in tensors))
    shape = [*x.shape[:axis], *index_shape, *x.shape[axis + len(tensors) :]]
    # The op's meta function checks no shape.
    torch.broadcast_shapes(*(each.shape for each in tensors))
    while values.rank > len(shape) and values.shape[0] == 1:
        values = values.reshape(values.shape[1:])
    if values.rank > len(shape) or list(torch.broadcast_shapes(values.shape, shape)) != shape:
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {shape}"
        )
    result = x.apply("index_put", values.cast(x.dtype), *tensors, axis=axis, accumulate=accumulates)
    return result.transpose([order.index(each) for each in range(x.rank)])
