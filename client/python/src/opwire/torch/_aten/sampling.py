"""Random numbers, which the server draws."""

from typing import Any

import torch

from opwire.torch._aten.symbols import (
    Operand,
    Symbol,
    UnsupportedError,
    arange,
    emit,
    emit_node,
    full,
    get_random_state,
    get_type_name,
    get_working_type,
)
from opwire.torch._aten.table import Meta, aten, lowers


def _draw(op: str, out: Meta, dtype: torch.dtype, **attrs: Any) -> Symbol:
    if not dtype.is_floating_point:
        raise RuntimeError(f"{op}_ needs a floating-point tensor, not one of {dtype}")
    attrs |= {"shape": tuple(out.shape), "dtype": get_type_name(dtype)}
    return emit(op, [get_random_state()], out.shape, dtype, **attrs)


@lowers(aten.uniform_.default)
def lower_uniform(out: Meta, _: Symbol, low: float = 0, high: float = 1, **__: Any) -> Symbol:
    if low > high:
        raise RuntimeError(f"uniform_ expects from <= to, but got from={low} and to={high}")
    return _draw("uniform", out, out.dtype, min=float(low), max=float(high))


@lowers(aten.normal_.default)
def lower_normal(out: Meta, _: Symbol, mean: float = 0, deviation: float = 1, **__: Any) -> Symbol:
    if deviation < 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {deviation}")
    return _draw("normal", out, out.dtype, mean=float(mean), std=float(deviation))


@lowers(aten.exponential_.default)
def lower_exponential(out: Meta, _: Symbol, rate: float = 1, **__: Any) -> Symbol:
    # Half a step keeps it above 0, since sampling divides by it.
    return (-(_draw("uniform", out, torch.float64) + 2.0**-49)).apply("log1p") / -rate


@lowers(aten.bernoulli_, lifts_floats=True)
def lower_bernoulli(out: Meta, _: Symbol, probability: Operand = 0.5, **__: Any) -> Symbol:
    dtype = get_working_type(out.dtype) if out.dtype.is_floating_point else torch.float32
    return _draw("uniform", out, dtype) < probability


def _count_exact_integers(dtype: torch.dtype) -> int:
    """From 0 up."""
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype is torch.bool else torch.iinfo(dtype).max + 1


@lowers(aten.random_)
def lower_random(out: Meta, _: Symbol, *bounds: int | None, **__: Any) -> Symbol:
    """Takes 63 random bits modulo the range, as PyTorch does with 64."""
    low, high = [0, 0, *(bounds or [None])][-2:]
    low, high = low or 0, _count_exact_integers(out.dtype) if high is None else high
    if not 0 < high - low <= 1 << 63:
        raise UnsupportedError
    state, shape = get_random_state(), [*out.shape, 2]
    halves = emit("uniform", [state], shape, torch.float64, shape=shape, dtype="f64")
    halves = (halves * (1 << 32)).cast(torch.int64) * (arange(2, (1 << 32) - 1) + 1)
    bits = halves.reduce("sum", [len(out.shape)]).combine("bitwise_and", (1 << 63) - 1)
    return (bits if high - low == 1 << 63 else bits.combine("remainder", high - low)) + low


@lowers(aten.native_dropout)
def lower_dropout(_: Meta, x: Symbol, probability: float, is_training: bool | None) -> list[Symbol]:
    if is_training is False:
        return [x, full(x.shape, True, torch.bool)]
    outputs = [(x.shape, x.dtype), (x.shape, torch.bool)]
    return emit_node("dropout", [x, get_random_state()], outputs, {"p": float(probability)})


@lowers(aten.native_dropout_backward)
def lower_dropout_backward(_: Meta, dy: Symbol, mask: Symbol, scale: float) -> Symbol:
    if not dy.is_float:
        raise UnsupportedError
    dy = dy.widen()
    return dy * (mask.cast(dy.dtype) * scale)
