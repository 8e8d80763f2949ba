"""Batch, layer and group normalisation, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from opwire.torch._aten.symbols import (
    Shape,
    Symbol,
    UnsupportedError,
    emit_node,
    emit_vjp,
    full,
    get_working_type,
    store,
)
from opwire.torch._aten.table import Meta, aten, lowers

MaybeSymbol = Symbol | None


def _invert_deviation(variance: Symbol, epsilon: float) -> Symbol:
    return (variance + epsilon).apply("rsqrt")


def _list_batch_norm_inputs(x: Symbol, *parameters: MaybeSymbol) -> list[Symbol]:
    """x, scale, bias, mean and variance, with the defaults of those that are missing."""
    if not x.element_count:
        raise UnsupportedError
    if x.rank > 5:
        x = x.reshape([*x.shape[:2], math.prod(x.shape[2:])])
    dtype = get_working_type(x.dtype)
    return [x] + [
        each.cast(dtype) if each and each.element_count else full(x.shape[1:2], default, dtype)
        for each, default in zip(parameters, (1, 0, 0, 1), strict=True)
    ]


@lowers(aten._native_batch_norm_legit_functional)
def lower_batch_norm_functional(
    _: Meta,
    x: Symbol,
    scale: MaybeSymbol,
    bias: MaybeSymbol,
    mean: MaybeSymbol,
    variance: MaybeSymbol,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[MaybeSymbol]:
    if epsilon < 0:
        raise UnsupportedError
    inputs = _list_batch_norm_inputs(x, scale, bias, mean, variance)
    old_mean, old_variance = inputs[3:]
    if not is_training:
        y = inputs[0].apply("batch_norm", *inputs[1:], epsilon=epsilon)
        return [y, old_mean, _invert_deviation(old_variance, epsilon), mean, variance]
    attrs = {"is_test": False, "epsilon": epsilon, "with_statistics": True}
    outputs = [(each.shape, each.dtype) for each in inputs]
    y, *_unused, batch_mean, batch_variance = emit_node("batch_norm", inputs, outputs, attrs)
    count = x.element_count // x.shape[1]
    unbiased_variance = batch_variance * count / (count - 1)
    return [
        y,
        batch_mean,
        _invert_deviation(batch_variance, epsilon),
        old_mean * (1 - momentum) + batch_mean * momentum,
        old_variance * (1 - momentum) + unbiased_variance * momentum,
    ]


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def lower_batch_norm(
    out: Meta,
    x: Symbol,
    scale: MaybeSymbol,
    bias: MaybeSymbol,
    mean: MaybeSymbol,
    variance: MaybeSymbol,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[MaybeSymbol]:
    results = lower_batch_norm_functional(
        out, x, scale, bias, mean, variance, is_training, momentum, epsilon
    )
    for statistic, updated in zip((mean, variance), results[3:], strict=True):
        if is_training and statistic and updated:
            store(statistic, updated)
    return results[:3]


lowers(aten._native_batch_norm_legit.no_stats)(
    lambda out, x, scale, bias, *rest: lower_batch_norm(out, x, scale, bias, None, None, *rest)
)


@lowers(aten._native_batch_norm_legit_no_training)
def lower_batch_norm_inference(out: Meta, *args: Any) -> list[MaybeSymbol]:
    arguments: list[Any] = [*args[:5], False, *args[5:]]
    return lower_batch_norm(out, *arguments)


@lowers(aten.native_batch_norm_backward)
def lower_batch_norm_backward(
    _: Meta,
    dy: Symbol,
    x: Symbol,
    scale: MaybeSymbol,
    mean: MaybeSymbol,
    variance: MaybeSymbol,
    __: MaybeSymbol,
    ___: MaybeSymbol,
    is_training: bool,
    epsilon: float,
    ____: Sequence[bool],
) -> list[Symbol]:
    # The running statistics have changed since a training pass, which did not depend on them.
    statistics = (None, None) if is_training else (mean, variance)
    inputs = _list_batch_norm_inputs(x, scale, None, *statistics)
    dy = dy.reshape(inputs[0].shape)
    return emit_vjp("batch_norm", inputs, dy, 3, is_test=not is_training, epsilon=epsilon)


def _normalize(
    op: str,
    x: Symbol,
    parameters: Sequence[MaybeSymbol],
    set_count: int,
    epsilon: float,
    **attrs: int,
) -> list[Symbol]:
    scale, bias = parameters
    if not x.element_count or epsilon < 0:
        raise UnsupportedError
    if any(each and each.dtype != x.dtype for each in parameters):
        x = x.widen()
    if bias and not scale:
        scale = full(bias.shape, 1, x.dtype)
    inputs = [each and each.cast(x.dtype) for each in (x, scale, bias)]
    outputs = [(x.shape, x.dtype), *[((set_count,), get_working_type(x.dtype))] * 2]
    y, mean, variance = emit_node(
        op, inputs, outputs, {"epsilon": epsilon, "with_statistics": True, **attrs}
    )
    return [y, mean, _invert_deviation(variance, epsilon)]


@lowers(aten.native_layer_norm)
def lower_layer_norm(
    out: Meta, x: Symbol, shape: Shape, scale: MaybeSymbol, bias: MaybeSymbol, epsilon: float
) -> list[Symbol]:
    axis = x.rank - len(shape)
    return _normalize("layer_norm", x, (scale, bias), out[1].numel(), epsilon, begin_norm_axis=axis)


@lowers(aten.native_group_norm)
def lower_group_norm(
    out: Meta, x: Symbol, scale: MaybeSymbol, bias: MaybeSymbol, *rest: Any
) -> list[Symbol]:
    *_, groups, epsilon = rest
    return _normalize("group_norm", x, (scale, bias), out[1].numel(), epsilon, groups=groups)


@lowers(aten.native_layer_norm_backward)
def lower_layer_norm_backward(
    _: Meta,
    dy: Symbol,
    x: Symbol,
    shape: Shape,
    mean: Symbol,
    inverse_deviation: Symbol,
    scale: MaybeSymbol,
    *__: object,
) -> list[Symbol]:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    dy, unit = dy.widen(), (x.widen() - mean) * inverse_deviation
    scaled = dy * scale if scale else dy
    alignment, offset = (scaled * unit).reduce("mean", inner), scaled.reduce("mean", inner)
    dx = (scaled - offset - unit * alignment) * inverse_deviation
    return [dx, (dy * unit).reduce("sum", outer), dy.reduce("sum", outer)]


@lowers(aten.native_group_norm_backward)
def lower_group_norm_backward(
    _: Meta,
    dy: Symbol,
    x: Symbol,
    mean: Symbol,
    inverse_deviation: Symbol,
    scale: MaybeSymbol,
    batch: int,
    channels: int,
    cell_count: int,
    groups: int,
    __: Sequence[bool],
) -> list[Symbol]:
    """x is never reshaped, so that the server may keep it channel-last."""
    if not x.element_count:
        raise UnsupportedError
    per_channel = [batch, channels, *[1] * (x.rank - 2)]
    grouped = [batch, groups, channels // groups]

    def spread(per_group: Symbol) -> Symbol:
        return per_group.widen().reshape([batch, groups, 1]).expand(grouped).reshape(per_channel)

    dy, inverse_deviation = dy.widen(), spread(inverse_deviation)
    unit = (x.widen() - spread(mean)) * inverse_deviation
    sums = [terms.reduce("sum", range(2, x.rank)) for terms in (dy * unit, dy)]
    gain = scale.widen().reshape([1, *per_channel[1:]]) if scale else 1
    alignment, offset = (
        spread((each * gain).reshape(grouped).reduce("mean", [2]) / cell_count) for each in sums
    )
    dx = (dy * gain - offset - unit * alignment) * inverse_deviation
    return [dx, *(each.reduce("sum", [0]) for each in sums)]
