"""Activations, and their gradients."""

from functools import partial
from typing import Any

import torch

from opwire.torch._aten.arithmetic import lower_as_op, lower_clamp
from opwire.torch._aten.symbols import Number, Symbol, UnsupportedError, emit_vjp, where
from opwire.torch._aten.table import Meta, aten, lowers

lower_as_op("sigmoid", "tanh", "silu")


def _differentiate(op: str, _: Meta, dy: Symbol, x: Symbol, **attrs: Any) -> Symbol:
    if dy.shape != x.shape or dy.dtype != x.dtype:
        raise UnsupportedError
    return emit_vjp(op, [x], dy, **attrs)[0]


for _name, _op in (("hardswish", "hard_swish"), ("hardsigmoid", "hard_sigmoid")):
    lowers(getattr(aten, _name))(lambda _, x, op=_op: x.apply(op))
    lowers(getattr(aten, f"{_name}_backward"))(partial(_differentiate, _op))
lowers(aten.silu_backward)(partial(_differentiate, "silu"))


@lowers(aten.relu)
def lower_relu(_: Meta, x: Symbol) -> Symbol:
    return x.apply("relu") if x.is_float else x.combine("maximum", 0)


@lowers(aten.threshold_backward)
def lower_threshold_backward(_: Meta, dy: Symbol, x: Symbol, threshold: Number) -> Symbol:
    return where(x <= threshold, 0, dy)


@lowers(aten.hardtanh)
def lower_hardtanh(out: Meta, x: Symbol, low: Number = -1, high: Number = 1) -> Symbol:
    is_relu6 = x.is_float and (low, high) == (0, 6)
    return x.apply("relu6") if is_relu6 else lower_clamp(out, x, low, high)


@lowers(aten.hardtanh_backward)
def lower_hardtanh_backward(out: Meta, dy: Symbol, x: Symbol, low: Number, high: Number) -> Symbol:
    if (low, high) == (0, 6):
        return _differentiate("relu6", out, dy, x)
    return where(x <= low, 0, where(x >= high, 0, dy))


@lowers(aten.leaky_relu)
def lower_leaky_relu(_: Meta, x: Symbol, slope: Number = 0.01) -> Symbol:
    return x.apply("leaky_relu", negative_slope=float(slope))


@lowers(aten.leaky_relu_backward)
def lower_leaky_relu_backward(
    _: Meta, dy: Symbol, x: Symbol, slope: Number, is_result: bool
) -> Symbol:
    if is_result and slope < 0:
        raise UnsupportedError
    return where(x > 0, dy.widen(), dy.widen() * slope)


@lowers(aten.gelu)
def lower_gelu(_: Meta, x: Symbol, approximate: str = "none") -> Symbol:
    return x.apply("gelu", approximate=approximate == "tanh")


@lowers(aten.gelu_backward)
def lower_gelu_backward(out: Meta, dy: Symbol, x: Symbol, approximate: str = "none") -> Symbol:
    return _differentiate("gelu", out, dy, x, approximate=approximate == "tanh")


@lowers(aten.softplus)
def lower_softplus(_: Meta, x: Symbol, beta: Number = 1, threshold: Number = 20) -> Symbol:
    if beta <= 0:
        raise UnsupportedError
    return x.apply("softplus", beta=float(beta), threshold=float(threshold))


@lowers(aten.sigmoid_backward)
def lower_sigmoid_backward(_: Meta, dy: Symbol, y: Symbol) -> Symbol:
    y = y.widen()
    return (1 - y) * dy * y


@lowers(aten.tanh_backward)
def lower_tanh_backward(_: Meta, dy: Symbol, y: Symbol) -> Symbol:
    y = y.widen()
    return (1 - y * y) * dy


def lower_softmax(op: str, out: Meta, x: Symbol, axis: int, _: bool) -> Symbol:
    return x.cast(out.dtype).apply(op, axis=axis)


lowers(aten._softmax)(partial(lower_softmax, "softmax"))
lowers(aten._log_softmax)(partial(lower_softmax, "log_softmax"))


@lowers(aten._softmax_backward_data)
def lower_softmax_backward(_: Meta, dy: Symbol, y: Symbol, axis: int, __: torch.dtype) -> Symbol:
    dy, y = dy.widen(), y.widen()
    return y * (dy - (dy * y).reduce("sum", [y.wrap_axis(axis)]))


@lowers(aten._log_softmax_backward_data)
def lower_log_softmax_backward(
    _: Meta, dy: Symbol, y: Symbol, axis: int, __: torch.dtype
) -> Symbol:
    dy = dy.widen()
    return dy - y.widen().apply("exp") * dy.reduce("sum", [y.wrap_axis(axis)])
