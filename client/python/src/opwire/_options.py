"""The types of the arguments that describe a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from opwire._arrays import Array
from opwire._graph import Graph
from opwire._resident import DefinedGraph, SavedPass, Tensor

Target: TypeAlias = str | Graph | DefinedGraph | SavedPass
Key: TypeAlias = int | str
"""A position, or a graph's name for it."""
Operands: TypeAlias = Sequence[Any] | Mapping[Any, Any] | Array | Tensor
"""Arrays or Tensors: a list, a mapping from Keys, or just one."""


class BackwardOptions(TypedDict, total=False):
    keep: bool
    send_grads: Iterable[Key]
    timeout: float | None
    traceparent: str | None


class RunOptions(BackwardOptions, total=False):
    output_grads: Operands | None
    wrt: Iterable[Key] | None
    save: bool | Iterable[Key]
    send: Iterable[Key]
    parameters: Iterable[Any]
    donate: Iterable[Key]
    device: str
    allow_tf32: bool
