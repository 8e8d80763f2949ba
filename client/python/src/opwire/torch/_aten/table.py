"""The lowering of each ATen op that the server runs."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

aten: Any = torch.ops.aten
Meta: TypeAlias = Any
"""An op's result on the meta device: a tensor, or a tuple of them."""
F = TypeVar("F", bound=Callable[..., Any])
_DECOMPOSED_KEY = "CompositeImplicitAutograd"


class Lowering(NamedTuple):
    function: Callable[..., Any]
    """Takes the op's Meta, and then its arguments with Symbols for tensors. Its results are cast
    and broadcast to the Meta's."""
    lifts_floats: bool
    """Whether float arguments are Symbols too, so that a new learning rate is no new graph."""
    is_in_place: bool = False


LOWERINGS: dict[Any, Lowering] = {}


def list_overloads(op: Any) -> list[Any]:
    """An operator stands for its overloads that a device can implement, but those with out=."""
    if not hasattr(op, "overloads"):
        return [op]
    return [
        overload
        for overload in (getattr(op, name) for name in op.overloads())
        if torch._C._dispatch_has_kernel(overload.name())
        and not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), _DECOMPOSED_KEY)
        and not any(argument.is_out for argument in overload._schema.arguments)
    ]


def describe_arguments(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


def find_variant(op: Any, name: str) -> Any:
    """The overload of the ATen operator `name` that has `op`'s arguments, but no out=."""
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    for overload in list_overloads(packet) if packet is not None else ():
        if describe_arguments(overload) == describe_arguments(op):
            return overload
    return None


def lowers(*ops: Any, lifts_floats: bool = False) -> Callable[[F], F]:
    """Also covers each op's in-place variant."""

    def register(function: F) -> F:
        for op in (overload for each in ops for overload in list_overloads(each)):
            name = op.overloadpacket.__name__
            is_in_place = name.endswith("_") and not name.endswith("__")
            LOWERINGS[op] = Lowering(function, lifts_floats, is_in_place)
            if not is_in_place and (variant := find_variant(op, name + "_")):
                LOWERINGS[variant] = Lowering(function, lifts_floats, is_in_place=True)
        return function

    return register
