"""Our decompositions, which go before PyTorch's. One may return NotImplemented."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch._decomp

from opwire.torch._aten.table import aten, list_overloads
from opwire.torch._backend import Op

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {}

# PyTorch's decompositions of these give other results than its kernels.
_EXCLUDED = {aten._scaled_dot_product_flash_attention_for_cpu.default}


def find_decomposition(op: Op) -> Callable[..., Any] | None:
    if op in _EXCLUDED:
        return None
    return DECOMPOSITIONS.get(op) or torch._decomp.decomposition_table.get(op)


def decomposes(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update({each: function for op in ops for each in list_overloads(op)})
        return function

    return register
