"""Matrix products."""

import torch

from opwire.torch._aten.symbols import Number, Symbol, UnsupportedError, emit
from opwire.torch._aten.table import Meta, aten, lowers


def _undo_transpose(x: Symbol) -> tuple[Symbol, bool]:
    """The server reads a transposed operand where it lies."""
    swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    producer = x.resolve().producer
    if producer and producer[0] == "transpose" and producer[2] == swapped:
        return producer[1], True
    return x, False


def _multiply_integers(a: Symbol, b: Symbol) -> Symbol:
    max_term_count = 1 << 24
    if a.element_count * b.shape[-1] > max_term_count or a.dtype is torch.bool:
        raise UnsupportedError
    terms = a.reshape([*a.shape, 1]) * b.reshape([*b.shape[:-2], 1, *b.shape[-2:]])
    return terms.reduce("sum", [a.rank - 1], torch.int64).reshape([*a.shape[:-1], b.shape[-1]])


def _check_types(*operands: Symbol) -> None:
    if len({each.dtype for each in operands}) > 1:
        names = " and ".join(str(each.dtype) for each in operands)
        raise RuntimeError(
            f"the operands of a matrix product must have the same dtype, not {names}"
        )


@lowers(aten.mm.default, aten.bmm.default)
def lower_mm(_: Meta, a: Symbol, b: Symbol) -> Symbol:
    _check_types(a, b)
    if not a.is_float:
        return _multiply_integers(a, b).cast(a.dtype)
    shape = [*a.shape[:-1], b.shape[-1]]
    (a, transposes_a), (b, transposes_b) = _undo_transpose(a), _undo_transpose(b)
    return emit(
        "matmul", [a, b], shape, a.dtype, transpose_x=transposes_a, transpose_y=transposes_b
    )


@lowers(aten.mv)
def lower_mv(out: Meta, a: Symbol, b: Symbol) -> Symbol:
    return lower_mm(out, a, b.reshape([b.shape[0], 1])).reshape(a.shape[:1])


@lowers(aten.dot, aten.vdot)
def lower_dot(out: Meta, a: Symbol, b: Symbol) -> Symbol:
    return lower_mv(out, a.reshape([1, a.shape[0]]), b)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def lower_addmm(
    out: Meta, bias: Symbol, a: Symbol, b: Symbol, beta: Number = 1, alpha: Number = 1
) -> Symbol:
    _check_types(bias, a, b)
    if a.is_float and a.rank == b.rank == 2 and bias.shape == b.shape[1:] and alpha == beta == 1:
        weight, is_transposed = _undo_transpose(b)
        return emit("linear", [a, weight, bias], out.shape, a.dtype, transpose_weight=is_transposed)
    product = (lower_mv if b.rank == 1 else lower_mm)(out, a, b).widen() * alpha
    # With a beta of 0, a NaN in the bias is ignored.
    return product + bias.widen() * beta if beta else product
