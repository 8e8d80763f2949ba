"""Element-wise arithmetic, comparisons and logic, with PyTorch's type promotion."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opwire.torch._aten.symbols import Operand, Symbol, get_working_type, to_symbol, where
from opwire.torch._aten.table import Meta, aten, lowers

# Beside its square, 1 is lost even in f64.
_HUGE = 1e9


def _is_wide_number(operand: Operand) -> bool:
    return not isinstance(operand, Symbol) or operand.is_number or not operand.rank


def convert(dtype: torch.dtype, *operands: Operand) -> list[Symbol]:
    """To the working type of `dtype`. As in PyTorch, a number is not rounded to 16 bits first."""
    working_type = get_working_type(dtype)
    return [
        to_symbol(each if _is_wide_number(each) else to_symbol(each, dtype), working_type)
        for each in operands
    ]


def promote_types(a: Operand, b: Operand) -> torch.dtype:
    def make_example(operand: Operand) -> Any:
        if not isinstance(operand, Symbol):
            return operand
        shape = (1,) * min(operand.rank, 1)
        return 0.5 if operand.is_number else torch.empty(shape, dtype=operand.dtype, device="meta")

    return torch.result_type(make_example(a), make_example(b))


def _combine(op: str, out: Meta, a: Operand, b: Operand) -> Symbol:
    if isinstance(a, Symbol) and isinstance(b, Symbol) and a.dtype == b.dtype == out.dtype:
        return a.combine(op, b)
    x, y = convert(out.dtype, a, b)
    return x.combine(op, y)


def _get_result_type(out: Meta, a: Operand, b: Operand) -> Meta:
    """An op in place computes in the promoted type, though its result has another."""
    dtype = torch.promote_types(promote_types(a, b), out.dtype)
    return out if dtype == out.dtype else torch.empty((), dtype=dtype, device="meta")


def _is_one(operand: Operand) -> bool:
    return not isinstance(operand, Symbol) and operand == 1


@lowers(aten.add, lifts_floats=True)
def lower_add(out: Meta, a: Operand, b: Operand, alpha: Operand = 1) -> Symbol:
    if out.dtype is torch.bool:
        x, y, factor = convert(out.dtype, a, b, alpha)
        return x.combine("logical_or", y.combine("logical_and", factor))
    out = _get_result_type(out, a, b)
    if _is_one(alpha):
        return _combine("add", out, a, b)
    x, y, factor = convert(out.dtype, a, b, alpha)
    return x + y * factor


@lowers(aten.sub, lifts_floats=True)
def lower_sub(out: Meta, a: Operand, b: Operand, alpha: Operand = 1) -> Symbol:
    out = _get_result_type(out, a, b)
    if _is_one(alpha):
        return _combine("subtract", out, a, b)
    x, y, factor = convert(out.dtype, a, b, alpha)
    return x - y * factor


@lowers(aten.rsub, lifts_floats=True)
def lower_rsub(out: Meta, a: Operand, b: Operand, alpha: Operand = 1) -> Symbol:
    return lower_sub(out, b, a, alpha)


@lowers(aten.mul, lifts_floats=True)
def lower_mul(out: Meta, a: Operand, b: Operand) -> Symbol:
    op = "logical_and" if out.dtype is torch.bool else "multiply"
    return _combine(op, _get_result_type(out, a, b), a, b)


@lowers(aten.div, lifts_floats=True)
def lower_div(out: Meta, a: Operand, b: Operand, rounding_mode: str | None = None) -> Symbol:
    op = "floor_divide" if rounding_mode == "floor" else "divide"
    quotient = _combine(op, _get_result_type(out, a, b), a, b)
    if rounding_mode == "trunc" and quotient.is_float:
        return quotient.cast(out.dtype).apply("trunc")
    return quotient


def lower_binary(op: str, out: Meta, a: Operand, b: Operand) -> Symbol:
    dtype = _get_result_type(out, a, b).dtype
    return to_symbol(a, dtype).combine(op, b)


def lower_comparison(op: str, _: Meta, a: Operand, b: Operand) -> Symbol:
    return to_symbol(a, promote_types(a, b)).compare(op, b)


def lower_logical(op: str, _: Meta, a: Symbol, b: Symbol) -> Symbol:
    return a.cast(torch.bool).compare(op, b)


for _name, _op in {
    "maximum": "maximum",
    "minimum": "minimum",
    "remainder": "remainder",
    "fmod": "fmod",
    "floor_divide": "floor_divide",
    "atan2": "atan2",
    "bitwise_and": "bitwise_and",
    "bitwise_or": "bitwise_or",
    "bitwise_xor": "bitwise_xor",
    "bitwise_left_shift": "bitwise_left_shift",
    "bitwise_right_shift": "bitwise_right_shift",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}.items():
    lowers(getattr(aten, _name), lifts_floats=True)(partial(lower_binary, _op))
for _name, _op in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}.items():
    lowers(getattr(aten, _name), lifts_floats=True)(partial(lower_comparison, _op))
for _op in ("logical_and", "logical_or", "logical_xor"):
    lowers(getattr(aten, _op))(partial(lower_logical, _op))


@lowers(aten.pow)
def lower_pow(out: Meta, base: Operand, exponent: Operand) -> Symbol:
    if isinstance(exponent, Symbol):
        x, y = convert(out.dtype, base, exponent)
        return x.combine("pow", y)
    x = to_symbol(base, out.dtype)
    if not x.is_float:
        if exponent < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        return x.cast(torch.int64).apply("pow", factor=int(exponent))
    if abs(exponent) == 0.5:
        return x.apply("sqrt" if exponent > 0 else "rsqrt")
    if abs(exponent) <= 8 and exponent == int(exponent):
        return x.apply("pow", factor=int(exponent))
    return x.widen().combine("pow", exponent)


def _scale_product(
    op: str, out: Meta, x: Symbol, a: Symbol, b: Symbol, value: Operand = 1
) -> Symbol:
    x, a, b, factor = convert(out.dtype, x, a, b, value)
    return x + (a if _is_one(value) else a * factor).combine(op, b)


lowers(aten.addcmul, lifts_floats=True)(partial(_scale_product, "multiply"))
lowers(aten.addcdiv, lifts_floats=True)(partial(_scale_product, "divide"))


@lowers(aten.lerp, lifts_floats=True)
def lower_lerp(out: Meta, start: Symbol, end: Symbol, weight: Operand) -> Symbol:
    start, end, share = convert(out.dtype, start, end, weight)
    # Each end is exact.
    is_near_start = share.apply("abs") < 0.5
    return where(is_near_start, share, share - 1) * (end - start) + where(is_near_start, start, end)


@lowers(aten.clamp, lifts_floats=True)
def lower_clamp(
    out: Meta, x: Symbol, low: Operand | None = None, high: Operand | None = None
) -> Symbol:
    x = x.cast(out.dtype)
    if not x.is_float and x.dtype is not torch.bool:
        limits = torch.iinfo(x.dtype)
        low, high = (
            max(limits.min, min(each, limits.max)) if isinstance(each, (int, float)) else each
            for each in (low, high)
        )
    x = x if low is None else x.combine("maximum", low)
    return x if high is None else x.combine("minimum", high)


lowers(aten.clamp_min, lifts_floats=True)(lower_clamp)
lowers(aten.clamp_max, lifts_floats=True)(lambda out, x, high: lower_clamp(out, x, None, high))


@lowers(aten.where)
def lower_where(out: Meta, condition: Symbol, a: Operand, b: Operand) -> Symbol:
    return where(condition, to_symbol(a, out.dtype), b)


@lowers(aten.masked_fill, lifts_floats=True)
def lower_masked_fill(_: Meta, x: Symbol, mask: Symbol, value: Operand) -> Symbol:
    return where(mask, to_symbol(value, x.dtype), x)


def _lower_unary(function: Callable[[Symbol], Symbol], out: Meta, x: Symbol) -> Symbol:
    return function(x.cast(out.dtype))


def lower_as_op(*ops: str) -> None:
    """For functions that have the same name on the server."""
    for op in ops:
        lowers(getattr(aten, op))(partial(_lower_unary, partial(Symbol.apply, op=op)))


lower_as_op("exp", "log", "sqrt", "rsqrt", "expm1", "log1p", "erf", "erfc", "bitwise_not")
lower_as_op("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")


def _has_sign_bit(x: Symbol) -> Symbol:
    """Tells the zeros apart, but takes every NaN for positive."""
    return (x < 0).combine("logical_or", 1 / x < 0) if x.is_float else x.cast(torch.int64) < 0


def _compute_asinh(x: Symbol) -> Symbol:
    x = x.widen()
    size = x.apply("abs")
    near = (size + size * size / ((size * size + 1).apply("sqrt") + 1)).apply("log1p")
    result = where(size > _HUGE, size.apply("log") + math.log(2), near)
    return where(x < 0, -result, result)


def _compute_acosh(x: Symbol) -> Symbol:
    x = x.widen()
    near = ((x - 1) + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")).apply("log1p")
    return where(x > _HUGE, x.apply("log") + math.log(2), near)


def _compute_atanh(x: Symbol) -> Symbol:
    x = x.widen()
    return (x.apply("log1p") - (-x).apply("log1p")) * 0.5


_FUNCTIONS: dict[str, Callable[[Symbol], Symbol]] = {
    "asinh": _compute_asinh,
    "acosh": _compute_acosh,
    "atanh": _compute_atanh,
    "angle": lambda x: where(x < 0, math.pi, where(x >= 0, 0, x)),
    "neg": lambda x: -x,
    "abs": lambda x: x.apply("abs"),
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: x.widen().apply("log") * (1 / math.log(2)),
    "log10": lambda x: x.widen().apply("log") * (1 / math.log(10)),
    "exp2": lambda x: to_symbol(2, get_working_type(x.dtype)).combine("pow", x),
    "sign": lambda x: where(x > 0, to_symbol(1, x.dtype), where(x < 0, to_symbol(-1, x.dtype), 0)),
}
for _name, _function in (*_FUNCTIONS.items(), ("sgn", _FUNCTIONS["sign"])):
    lowers(getattr(aten, _name))(partial(_lower_unary, _function))
for _op in ("floor", "ceil", "trunc", "round"):
    lowers(getattr(aten, _op).default)(lambda _, x, op=_op: x.apply(op) if x.is_float else x)
lowers(aten.logical_not)(lambda _, x: x.compare("equal", 0))
lowers(aten.isnan)(lambda _, x: x.compare("not_equal", x))
lowers(aten.signbit)(lambda _, x: _has_sign_bit(x))


@lowers(aten.hypot)
def lower_hypot(out: Meta, a: Symbol, b: Symbol) -> Symbol:
    """Scaled, so that neither square overflows."""
    a, b = (each.apply("abs") for each in convert(out.dtype, a, b))
    larger = a.combine("maximum", b)
    ratio = a.combine("minimum", b) / larger
    result = where(larger.compare("equal", 0), 0, larger * (ratio * ratio + 1).apply("sqrt"))
    is_infinite = a.compare("equal", math.inf).combine("logical_or", b.compare("equal", math.inf))
    return where(is_infinite, math.inf, result)


def lower_extreme_number(op: str, out: Meta, a: Symbol, b: Symbol) -> Symbol:
    a, b = a.cast(out.dtype), b.cast(out.dtype)
    return where(a.compare("equal", a), where(b.compare("equal", b), a.combine(op, b), a), b)


lowers(aten.fmax)(partial(lower_extreme_number, "maximum"))
lowers(aten.fmin)(partial(lower_extreme_number, "minimum"))
