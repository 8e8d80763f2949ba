"""Convolution, pooling and interpolation, and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opwire.torch._aten.symbols import (
    Shape,
    Symbol,
    UnsupportedError,
    emit,
    emit_node,
    emit_vjp,
    full,
)
from opwire.torch._aten.table import Meta, aten, lowers


def _repeat_per_axis(sizes: Shape, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _describe_convolution(x: Symbol, weight: Symbol, *options: Any) -> tuple[str, dict[str, Any]]:
    strides, paddings, dilations, is_transposed, output_padding, groups = options
    if not x.is_float or 0 in (*x.shape[1:], *weight.shape):
        raise UnsupportedError
    if x.dtype != weight.dtype:
        raise RuntimeError(
            f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same"
        )
    rank = weight.rank - 2
    lists = {"strides": strides, "paddings": paddings, "dilations": dilations}
    lists |= {"output_padding": output_padding} if is_transposed else {}
    attrs = {name: _repeat_per_axis(sizes, rank) for name, sizes in lists.items()}
    return f"conv{rank}d{'_transpose' * is_transposed}", {**attrs, "groups": groups}


@lowers(aten.convolution)
def lower_convolution(
    out: Meta, x: Symbol, weight: Symbol, bias: Symbol | None, *options: Any
) -> Symbol:
    op, attrs = _describe_convolution(x, weight, *options)
    if bias and bias.shape != (out.shape[1],):
        raise RuntimeError(f"bias has shape {list(bias.shape)}; expected [{out.shape[1]}]")
    return emit(op, [x, weight, bias and bias.cast(x.dtype)], out.shape, x.dtype, **attrs)


@lowers(aten.convolution_backward)
def lower_convolution_backward(
    _: Meta, dy: Symbol, x: Symbol, weight: Symbol, __: Shape | None, *options: Any
) -> list[Symbol]:
    op, attrs = _describe_convolution(x, weight, *options[:-1])
    bias_gradient = dy.reduce("sum", [0, *range(2, dy.rank)])
    return [*emit_vjp(op, [x, weight], dy, 2, **attrs), bias_gradient]


def _add_batch_axis(x: Symbol, rank: int) -> Symbol:
    if not x.is_float:
        raise UnsupportedError
    return x if x.rank == rank + 2 else x.reshape([1, *x.shape])


def _get_window_attrs(
    rank: int, x: Symbol, output_shape: Shape, window: Sequence[Shape], ceil_mode: bool
) -> dict[str, Any]:
    kernel, strides, begins, dilations = (_repeat_per_axis(s or window[0], rank) for s in window)
    paddings: list[int] = []
    for axis in range(-rank, 0):
        end = begins[axis]
        if ceil_mode:  # PyTorch drops a last window that would start in the padding.
            span = dilations[axis] * (kernel[axis] - 1) + 1
            reach = (output_shape[axis] - 1) * strides[axis] + span - begins[axis]
            end = min(end, max(reach - x.shape[axis], 0))
        paddings += begins[axis], end
    attrs = {"kernel_size": kernel, "strides": strides, "dilations": dilations}
    return {**attrs, "paddings": paddings, "ceil_mode": ceil_mode}


def _get_max_pool_attrs(
    rank: int,
    x: Symbol,
    output_shape: Shape,
    kernel: Shape,
    strides: Shape = (),
    paddings: Shape = (0,),
    dilations: Shape = (1,),
    ceil_mode: bool = False,
    _: Symbol | None = None,
) -> dict[str, Any]:
    window = kernel, strides, paddings, dilations
    return _get_window_attrs(rank, x, output_shape, window, ceil_mode)


def _get_average_pool_attrs(
    rank: int,
    x: Symbol,
    output_shape: Shape,
    kernel: Shape,
    strides: Shape = (),
    paddings: Shape = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> dict[str, Any]:
    attrs = _get_window_attrs(rank, x, output_shape, (kernel, strides, paddings, [1]), ceil_mode)
    if divisor is not None:
        raise UnsupportedError
    return {**attrs, "pooling_type": "avg", "exclusive": not counts_padding}


def _get_adaptive_attrs(kind: str, rank: int, _: Symbol, shape: Shape, *__: Any) -> dict[str, Any]:
    return {"kernel_size": list(shape[-rank:]), "adaptive": True, "pooling_type": kind}


def lower_pool(get_attrs: Any, rank: int, out: Meta, x: Symbol, *options: Any) -> Any:
    has_indices = isinstance(out, tuple)
    shape = (out[0] if has_indices else out).shape
    attrs = get_attrs(rank, x, shape, *options)
    x = _add_batch_axis(x, rank)
    shape = (*x.shape[:2], *shape[-rank:])
    if not has_indices:
        return emit(f"pool{rank}d", [x], shape, x.dtype, **attrs)
    outputs = [(shape, x.dtype), (shape, torch.int32)]
    return emit_node(f"max_pool{rank}d_with_index", [x], outputs, attrs)


def lower_pool_backward(
    get_attrs: Any, rank: int, _: Meta, dy: Symbol, x: Symbol, *options: Any
) -> Symbol:
    attrs = get_attrs(rank, x, dy.shape, *options)
    x, dy = _add_batch_axis(x, rank), _add_batch_axis(dy, rank)
    is_max = attrs.get("pooling_type", "max") == "max"
    op = f"max_pool{rank}d_with_index" if is_max else f"pool{rank}d"
    return emit_vjp(op, [x if is_max else full(x.shape, 0, x.dtype)], dy, **attrs)[0]


for _rank in (2, 3):
    for _name, _get_attrs in {
        f"max_pool{_rank}d_with_indices": _get_max_pool_attrs,
        f"avg_pool{_rank}d": _get_average_pool_attrs,
        f"adaptive_max_pool{_rank}d": partial(_get_adaptive_attrs, "max"),
        f"_adaptive_avg_pool{_rank}d": partial(_get_adaptive_attrs, "avg"),
    }.items():
        lowers(getattr(aten, _name))(partial(lower_pool, _get_attrs, _rank))
        lowers(getattr(aten, f"{_name}_backward"))(partial(lower_pool_backward, _get_attrs, _rank))


def _get_resize_attrs(mode: str, x_shape: Shape, sizes: Shape, *options: Any) -> dict[str, Any]:
    blends = not mode.startswith("nearest")
    aligns_corners = blends and options[0]
    factors: list[Any] = [*options[blends:], None, None, None][: len(sizes)]
    ratios = [size / old for size, old in zip(sizes, x_shape[2:], strict=True)]
    if aligns_corners or all(not f or f == r for f, r in zip(factors, ratios, strict=True)):
        return {"mode": mode, "size": sizes, "align_corners": aligns_corners}
    for factor, size, old in zip(factors, sizes, x_shape[2:], strict=True):
        # The server leaves an axis alone if it keeps its size.
        if not factor or int(old * factor) != size or (size == old and factor != 1):
            raise UnsupportedError
    return {"mode": mode, "scale_factor": [float(factor) for factor in factors]}


def lower_resize(mode: str, out: Meta, x: Symbol, sizes: Shape, *options: Any) -> Symbol:
    if not x.is_float and not mode.startswith("nearest"):
        raise UnsupportedError
    attrs = _get_resize_attrs(mode, x.shape, sizes, *options)
    x = x if x.is_float else x.cast(torch.float32)
    return emit("interpolate", [x], out.shape, x.dtype, **attrs)


def lower_resize_backward(
    mode: str, _: Meta, dy: Symbol, sizes: Shape, x_shape: Shape, *options: Any
) -> Symbol:
    attrs = _get_resize_attrs(mode, x_shape, sizes, *options)
    return emit_vjp("interpolate", [full(x_shape, 0, dy.dtype)], dy, **attrs)[0]


for _name, _mode in {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{name}": "linear" for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": "cubic",
}.items():
    lowers(getattr(aten, _name).default)(partial(lower_resize, _mode))
    lowers(getattr(aten, f"{_name}_backward").default)(partial(lower_resize_backward, _mode))
