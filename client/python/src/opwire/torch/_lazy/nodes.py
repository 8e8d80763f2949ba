"""Graphs of server ops with fixed shapes, and how those of recorded ops are joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwire.torch._lazy.values import Value

# Merging these lets a gradient's node find what its forward node has computed. Merging any others
# could undo activation checkpointing.
_MERGED_OPS = frozenset({"reshape", "transpose", "slice", "expand", "full"})


class Node(NamedTuple):
    """A server op. Slots number a graph's inputs, and then each node's outputs in turn."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    inputs: tuple[int, ...]
    output_count: int
    is_vjp: bool


class Fragment:
    """A graph with fixed shapes. Immutable, and compared by identity."""

    failure_message: str | None = None
    """Stands for the server's, if its data makes it fail."""

    def __init__(self, name: str, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.name = name
        self.nodes = nodes
        self.outputs = outputs
        self.node_count = len(nodes)


class Record(NamedTuple):
    fragment: Fragment
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    location: str | None
    """The line that recorded it, if its data can make it fail."""


def link_records(
    records: Sequence[Record], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[list[Node], list[int], list[int]]:
    """Returns the nodes, the slots of `outputs`, and each node's index into `records`."""
    slots = {value: slot for slot, value in enumerate(inputs)}
    slot_count = len(inputs)
    nodes: list[Node] = []
    record_indices = []
    merged: dict[tuple[Any, ...], int] = {}
    for index, (fragment, operands, results, _) in enumerate(records):
        local_slots = [slots[value] for value in operands]
        for op, attrs, local_inputs, output_count, is_vjp in fragment.nodes:
            node_inputs = tuple([local_slots[slot] for slot in local_inputs])
            if op in _MERGED_OPS and not is_vjp:
                slot = merged.setdefault((op, attrs, node_inputs), slot_count)
                if slot != slot_count:
                    local_slots.append(slot)
                    continue
            nodes.append(Node(op, attrs, node_inputs, output_count, is_vjp))
            record_indices.append(index)
            local_slots += range(slot_count, slot_count + output_count)
            slot_count += output_count
        for value, slot in zip(results, fragment.outputs, strict=True):
            slots[value] = local_slots[slot]
    return nodes, [slots[value] for value in outputs], record_indices


class PrunedGraph(NamedTuple):
    input_indices: list[int]
    node_indices: list[int]
    nodes: list[Node]
    outputs: list[int]


def prune_graph(input_count: int, nodes: Sequence[Node], outputs: Sequence[int]) -> PrunedGraph:
    """Keeps the inputs and nodes that `outputs` need, and numbers their slots again."""
    needed = set(outputs)
    end = input_count + sum(node.output_count for node in nodes)
    kept = []
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        end -= node.output_count
        if end in needed or not needed.isdisjoint(range(end, end + node.output_count)):
            needed.update(node.inputs)
            kept.append((index, end))
    kept.reverse()

    input_indices = [slot for slot in range(input_count) if slot in needed]
    new_slots = {slot: new_slot for new_slot, slot in enumerate(input_indices)}
    new_nodes = []
    for index, first_slot in kept:
        op, attrs, inputs, output_count, is_vjp = nodes[index]
        new_inputs = tuple([new_slots[slot] for slot in inputs])
        new_nodes.append(Node(op, attrs, new_inputs, output_count, is_vjp))
        for slot in range(first_slot, first_slot + output_count):
            new_slots[slot] = len(new_slots)
    node_indices = [index for index, _ in kept]
    return PrunedGraph(input_indices, node_indices, new_nodes, [new_slots[s] for s in outputs])
