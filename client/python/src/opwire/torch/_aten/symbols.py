"""What lowerings are written in: symbolic tensors, whose operations append server nodes."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from opwire.torch._lazy.nodes import Node
from opwire.torch._lazy.values import TYPE_NAMES

MAX_RANK = 8
Shape: TypeAlias = Sequence[int]
Number: TypeAlias = bool | int | float


class UnsupportedError(Exception):
    """The server has nothing for these arguments."""


class Builder:
    """The nodes of one op's recipe. Not thread-safe."""

    def __init__(self, input_count: int) -> None:
        self.nodes: list[Node] = []
        self.slot_count = input_count
        self.writes: list[tuple[Symbol, Symbol]] = []
        """Operands, and what the op stores in them."""
        self.failure_message: str | None = None
        self.random_state_slot = input_count - 1


builder: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


class Symbol:
    """A dense, row-major tensor in a recipe. Its operators take numbers, but do not promote."""

    is_number = False
    """Whether it stands for a Python float, which promotes no tensor."""
    producer: tuple[str, Symbol, Any] | None = None
    """For a reshape or a transpose: the op, its input and its attribute."""

    def __init__(self, slot: int | Callable[[], Symbol], shape: Shape, dtype: torch.dtype) -> None:
        self._slot = slot
        self.shape = tuple(shape)
        self.dtype = dtype

    def resolve(self) -> Symbol:
        """An operand's nodes are appended only if it is read."""
        if not isinstance(self._slot, int):
            source = self._slot().resolve()
            self._slot, self.producer = source._slot, source.producer
        return self

    @property
    def slot(self) -> int:
        slot = self.resolve()._slot
        assert isinstance(slot, int)
        return slot

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def wrap_axis(self, axis: int) -> int:
        return axis % max(self.rank, 1)

    def apply(self, op: str, *others: Symbol | None, **attrs: Any) -> Symbol:
        """For an op whose result has this one's shape and type."""
        return emit(op, [self, *others], self.shape, self.dtype, **attrs)

    def cast(self, dtype: torch.dtype) -> Symbol:
        if dtype == self.dtype:
            return self
        name = get_type_name(dtype)
        return emit_node(
            "cast", [self], [(self.shape, dtype)], {"dtype": name, "overflow": "wrap"}
        )[0]

    def widen(self) -> Symbol:
        return self.cast(get_working_type(self.dtype))

    def reshape(self, shape: Shape) -> Symbol:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if 0 in shape:
            return full(shape, 0, self.dtype)
        if (producer := self.resolve().producer) and producer[0] == "reshape":
            return producer[1].reshape(shape)
        result = emit_node("reshape", [self], [(shape, self.dtype)], {"shape": shape})[0]
        result.producer = "reshape", self, shape
        return result

    def transpose(self, order: Sequence[int]) -> Symbol:
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if (producer := self.resolve().producer) and producer[0] == "transpose":
            return producer[1].transpose([producer[2][axis] for axis in order])
        result = emit("transpose", [self], shape, self.dtype, perm=order)
        result.producer = "transpose", self, tuple(order)
        return result

    def expand(self, shape: Shape) -> Symbol:
        if math.prod(shape) == self.element_count:
            return self.reshape(shape)
        return emit_node("expand", [self], [(shape, self.dtype)], {"shape": shape})[0]

    def narrow(self, shape: Shape) -> Symbol:
        """The first elements along each axis."""
        if tuple(shape) == self.shape:
            return self
        return emit("slice", [self], shape, self.dtype, starts=[0] * self.rank, ends=shape)

    def reduce(self, op: str, axes: Sequence[int], dtype: torch.dtype | None = None) -> Symbol:
        """Keeps the axes, with size 1."""
        if not axes or not self.rank:
            return self.reshape([*self.shape, 1]).reduce(op, [self.rank], dtype).reshape(self.shape)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return emit(op, [self], shape, dtype or self.dtype, axis=axes, keepdim=True)

    def combine(self, op: str, other: Operand, dtype: torch.dtype | None = None) -> Symbol:
        other = to_symbol(other, self.dtype)
        shape = broadcast_shapes(self.shape, other.shape)
        return emit(op, [self, other], shape, dtype or self.dtype)

    def compare(self, op: str, other: Operand) -> Symbol:
        return self.combine(op, other, torch.bool)

    def __add__(self, other: Operand) -> Symbol:
        return self.combine("add", other)

    def __sub__(self, other: Operand) -> Symbol:
        return self.combine("subtract", other)

    def __rsub__(self, other: Number) -> Symbol:
        return to_symbol(other, self.dtype) - self

    def __mul__(self, other: Operand) -> Symbol:
        is_one = not isinstance(other, Symbol) and other == 1
        return self if is_one else self.combine("multiply", other)

    def __truediv__(self, other: Operand) -> Symbol:
        return self.combine("divide", other)

    def __rtruediv__(self, other: Number) -> Symbol:
        return to_symbol(other, self.dtype) / self

    def __neg__(self) -> Symbol:
        return self.apply("negate")

    def __lt__(self, other: Operand) -> Symbol:
        return self.compare("less_than", other)

    def __le__(self, other: Operand) -> Symbol:
        return self.compare("less_equal", other)

    def __gt__(self, other: Operand) -> Symbol:
        return self.compare("greater_than", other)

    def __ge__(self, other: Operand) -> Symbol:
        return self.compare("greater_equal", other)


Operand: TypeAlias = Symbol | Number


def get_type_name(dtype: torch.dtype) -> str:
    if dtype not in TYPE_NAMES:
        raise UnsupportedError
    return TYPE_NAMES[dtype]


def get_working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def broadcast_shapes(*shapes: Shape) -> list[int]:
    """The op's meta function has checked them."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = result[axis] if size == 1 else size
    return result


def emit_node(
    op: str,
    inputs: Sequence[Symbol | None],
    outputs: Sequence[tuple[Shape, torch.dtype]],
    attrs: dict[str, Any],
    is_vjp: bool = False,
) -> list[Symbol]:
    """Leaves out the inputs and attributes that are None."""
    if any(len(shape) > MAX_RANK for shape, _ in outputs):
        raise UnsupportedError
    slots = tuple([symbol.slot for symbol in inputs if symbol is not None])
    frozen = tuple(
        (name, tuple(value) if isinstance(value, (list, tuple, range)) else value)
        for name, value in attrs.items()
        if value is not None
    )
    current = builder.get()
    current.nodes.append(Node(op, frozen, slots, len(outputs), is_vjp))
    first_slot, current.slot_count = current.slot_count, current.slot_count + len(outputs)
    return [Symbol(slot, *output) for slot, output in enumerate(outputs, first_slot)]


def emit(
    op: str, inputs: Sequence[Symbol | None], shape: Shape, dtype: torch.dtype, /, **attrs: Any
) -> Symbol:
    return emit_node(op, inputs, [(shape, dtype)], attrs)[0]


def emit_vjp(
    op: str, inputs: Sequence[Symbol | None], gradient: Symbol, count: int = 1, /, **attrs: Any
) -> list[Symbol]:
    """The gradients of the op's first `count` inputs."""
    outputs = [(symbol.shape, symbol.dtype) for symbol in inputs[:count] if symbol is not None]
    return emit_node(op, [*inputs, gradient], outputs, attrs, is_vjp=True)


def full(shape: Shape, value: Number, dtype: torch.dtype) -> Symbol:
    if dtype is torch.bool:
        value = int(bool(value))
    elif not dtype.is_floating_point:
        value = (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)
    elif value != value:
        return full(shape, 0, dtype) / 0
    elif value == 0 and math.copysign(1, value) < 0:
        return -full(shape, 0, dtype)
    else:
        # A whole number may be a size, which becomes a parameter of the graph.
        value = int(value) if abs(value) < 1 << 53 and value == int(value) else float(value)
    return emit("full", [], shape, dtype, shape=shape, value=value, dtype=get_type_name(dtype))


def arange(count: int, step: int = 1, start: int = 0) -> Symbol:
    return emit("arange", [], [count], torch.int64, end=count) * step + start


def to_symbol(operand: Operand, dtype: torch.dtype) -> Symbol:
    return operand.cast(dtype) if isinstance(operand, Symbol) else full((), operand, dtype)


def where(condition: Symbol, if_true: Operand, if_false: Operand) -> Symbol:
    """At least one of the two is a Symbol."""
    dtype = next(each.dtype for each in (if_true, if_false) if isinstance(each, Symbol))
    choices = [to_symbol(each, dtype) for each in (if_true, if_false)]
    shape = broadcast_shapes(condition.shape, choices[0].shape, choices[1].shape)
    return emit("where", [condition.cast(torch.bool), *choices], shape, dtype)


def get_random_state() -> Symbol:
    """A recipe has one, which is new at each call."""
    return Symbol(builder.get().random_state_slot, [2], torch.int64)


def store(operand: Symbol, value: Symbol) -> None:
    builder.get().writes.append((operand, value))
