"""Keeps a convolutional network's activations channel-last between graphs.

Within a graph the server does that by itself, and takes a transpose to or from that form as free.
Without this, each activation that a backward pass needs would be transposed twice.
"""

from __future__ import annotations

from collections.abc import Sequence

from opwire.torch._lazy.nodes import Node

# Their results are channel-first, whatever their inputs are.
_PLAIN_OPS = frozenset(
    {"reshape", "transpose", "matmul", "linear", "attention", "softmax_cross_entropy"}
    | {"gather", "scatter", "index", "index_put", "sort", "topk", "cumsum"}
)


def make_transpose(slot: int, rank: int, *, is_to_last: bool) -> Node:
    order = (0, *range(2, rank), 1) if is_to_last else (0, rank - 1, *range(1, rank - 1))
    return Node("transpose", (("perm", order),), (slot,), 1, False)


def find_channel_last_slots(input_count: int, nodes: Sequence[Node], seeds: set[int]) -> set[int]:
    """Those that the server is likely to hold in that form, given that it so holds `seeds`."""
    found, slot = set(seeds), input_count
    for op, _, inputs, output_count, is_vjp in nodes:
        if op.startswith("conv") or (op not in _PLAIN_OPS and not found.isdisjoint(inputs)):
            # The other gradients are those of filters and scales.
            found.update(range(slot, slot + (1 if is_vjp else output_count)))
        slot += output_count
    return found
