"""Operators for what the server has whole, but ATen would decompose before any device saw it."""

from collections.abc import Callable
from typing import Any

import torch

from opwire.torch._aten.symbols import Symbol, builder, emit, emit_vjp, get_random_state
from opwire.torch._aten.table import Meta, lowers

_library = torch.library.Library("opwire", "DEF")
ops: Any = torch.ops.opwire

_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? state, float dropout_p, "
    "bool is_causal, float scale"
)
_CROSS_ENTROPY = (
    "Tensor logits, Tensor labels, Tensor? weight, str reduction, int ignore_index, float smoothing"
)


def define_op(name: str, signature: str, compute_meta: Callable[..., Any], *tags: Any) -> None:
    _library.define(name + signature, tags=tags)
    _library.impl(name, compute_meta, "Meta")


def _make_attention_result(
    query: torch.Tensor, _: Any, value: torch.Tensor, *__: Any
) -> torch.Tensor:
    """Its heads are inside its rows if the query's are, as in PyTorch's own kernels."""
    batch, heads, rows = query.shape[:3]
    if query.stride(1) < query.stride(2):
        return query.new_empty(batch, rows, heads, value.shape[3]).transpose(1, 2)
    return query.new_empty(batch, heads, rows, value.shape[3])


def _make_like(tensor: torch.Tensor | None) -> torch.Tensor | None:
    is_float = tensor is not None and tensor.is_floating_point()
    return tensor.new_empty(tensor.shape) if tensor is not None and is_float else None


define_op(
    "random_state",
    "(Tensor like) -> Tensor",
    lambda like: like.new_empty(2, dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)
define_op(
    "attention",
    f"({_ATTENTION}) -> Tensor",
    _make_attention_result,
)
define_op(
    "attention_backward",
    f"(Tensor dy, {_ATTENTION}) -> (Tensor, Tensor, Tensor, Tensor?)",
    lambda _, *args: tuple(map(_make_like, args[:4])),
)
define_op(
    "cross_entropy",
    f"({_CROSS_ENTROPY}) -> Tensor",
    lambda logits, labels, _, reduction, *__: logits.new_empty(
        labels.shape if reduction == "none" else ()
    ),
)
define_op(
    "cross_entropy_backward",
    f"(Tensor dy, {_CROSS_ENTROPY}) -> Tensor",
    lambda _, logits, *__: _make_like(logits),
)


define_op(
    "check",
    "(Tensor x, Tensor is_valid, str message) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)


@lowers(ops.check)
def lower_check(_: Meta, x: Symbol, is_valid: Symbol, message: str) -> Symbol:
    """x itself, but its request fails unless `is_valid` is true. That needs no round trip."""
    builder.get().failure_message = message
    row = is_valid.reshape([1]).compare("equal", 0).cast(torch.int64)
    return emit("index", [x.reshape([1, x.element_count]), row], [1, x.element_count], x.dtype)


@lowers(ops.random_state)
def lower_random_state(*_: Any) -> Symbol:
    return get_random_state()


def _get_attention_attrs(probability: float, is_causal: bool, scale: float) -> dict[str, Any]:
    return {"dropout_p": probability, "is_causal": is_causal, "scale": scale}


@lowers(ops.attention)
def lower_attention(out: Meta, *args: Any) -> Symbol:
    return emit("attention", args[:5], out.shape, out.dtype, **_get_attention_attrs(*args[5:]))


@lowers(ops.attention_backward)
def lower_attention_backward(out: Meta, dy: Symbol, *args: Any) -> list[Symbol | None]:
    # The fourth input has an output even where it is a bool mask or the state.
    inputs = [each for each in args[:5] if each is not None]
    gradients = emit_vjp("attention", inputs, dy, 4, **_get_attention_attrs(*args[5:]))
    return [*gradients[:3], None if out[3] is None else gradients[3]]


def _get_loss_attrs(reduction: str, ignore_index: int, smoothing: float) -> dict[str, Any]:
    attrs = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    return {"axis": 1, **attrs}


@lowers(ops.cross_entropy)
def lower_cross_entropy(out: Meta, *args: Any) -> Symbol:
    attrs = _get_loss_attrs(*args[3:])
    return emit("softmax_cross_entropy", args[:3], out.shape, out.dtype, **attrs)


@lowers(ops.cross_entropy_backward)
def lower_cross_entropy_backward(_: Meta, dy: Symbol, *args: Any) -> Symbol:
    return emit_vjp("softmax_cross_entropy", args[:3], dy, **_get_loss_attrs(*args[3:]))[0]
