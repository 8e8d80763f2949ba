"""Turns a trace into a graph that serves every size, and the parameters for this one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import opwire
from opwire.torch._lazy.cache import LruCache
from opwire.torch._lazy.channels import find_channel_last_slots, make_transpose
from opwire.torch._lazy.nodes import Fragment, Node, Record, link_records, prune_graph
from opwire.torch._lazy.parameters import make_templates, renumber_parameters
from opwire.torch._lazy.trace import TraceContents
from opwire.torch._lazy.values import Value

_MAX_PROGRAMS = 32

Structure: TypeAlias = tuple[int, tuple[Node, ...], tuple[int, ...]]
"""A graph's input count, nodes and outputs."""


class Program:
    """Immutable. Its outputs are inputs that are to stay, results that are to stay, and `sent`."""

    def __init__(
        self,
        records: Sequence[Record],
        inputs: Sequence[Value],
        uploads: Sequence[Value],
        kept: Sequence[Value],
        sent: Sequence[Value],
    ) -> None:
        stored = {value: Value(value.layout) for value in inputs if value.is_channel_last}
        restorations = []
        for value, source in stored.items():
            node = make_transpose(0, len(value.layout.shape), is_to_last=False)
            restorations.append(
                Record(Fragment("a transpose", [node], [1]), [source], [value], None)
            )
        sources = [stored.get(value, value) for value in inputs]
        outputs = [*(stored.get(value, value) for value in uploads), *kept, *sent]
        nodes, slots, record_indices = link_records([*restorations, *records], sources, outputs)

        self.channel_last_outputs: list[int] = []
        candidates = [
            (index, rank)
            for index, value in enumerate(kept, len(uploads))
            if (rank := len(value.layout.shape)) >= 3
        ]
        if candidates and (stored or any(node.op.startswith("conv") for node in nodes)):
            seeds = set(range(len(inputs), len(inputs) + len(stored)))
            channel_last_slots = find_channel_last_slots(len(inputs), nodes, seeds)
            slot_count = len(inputs) + sum(node.output_count for node in nodes)
            for index, rank in candidates:
                if slots[index] in channel_last_slots:
                    nodes.append(make_transpose(slots[index], rank, is_to_last=True))
                    slots[index] = slot_count + len(self.channel_last_outputs)
                    self.channel_last_outputs.append(index)

        graph = prune_graph(len(inputs), nodes, slots)
        self.input_indices = graph.input_indices
        self.record_indices = {
            new_index: record_indices[index] - len(stored)
            for new_index, index in enumerate(graph.node_indices)
            if len(stored) <= index < len(record_indices)
        }
        self.parameter_indices = renumber_parameters(graph.nodes)
        self.structure: Structure = len(self.input_indices), (*graph.nodes,), (*graph.outputs,)
        self.definitions: dict[Any, opwire.DefinedGraph] = {}
        """By client, which spares hashing the structure."""


class BoundProgram(NamedTuple):
    program: Program
    parameters: list[Any]


class ProgramCache:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._by_trace: LruCache[BoundProgram] = LruCache(_MAX_PROGRAMS)
        self._by_structure: LruCache[Program] = LruCache(_MAX_PROGRAMS)

    def get_or_build(
        self,
        records: Sequence[Record],
        contents: TraceContents,
        uploads: Sequence[Value],
        kept: Sequence[Value],
        sent: Sequence[Value],
    ) -> BoundProgram:
        outputs = (*uploads, *kept, *sent)
        output_key = tuple([contents.slots[value] for value in outputs]), len(sent)

        def bind_program() -> BoundProgram:
            templates, parameters = make_templates(records)
            labels = {fragment: (index,) for index, fragment in enumerate(templates)}
            key = (
                tuple([(each.nodes, each.outputs) for each in templates.values()]),
                tuple(map(labels.get, contents.key, contents.key)),
                output_key,
                tuple([len(value.layout.shape) for value in (*contents.inputs, *kept)]),
            )

            def build_program() -> Program:
                generic = [Record(templates[each.fragment], *each[1:]) for each in records]
                return Program(generic, contents.inputs, uploads, kept, sent)

            program = self._by_structure.get_or_build(key, build_program)
            return BoundProgram(program, [parameters[i] for i in program.parameter_indices])

        return self._by_trace.get_or_build((contents.key, output_key), bind_program)


def build_graph(structure: Structure) -> opwire.Graph:
    """Values are named by their slots, and nodes by their indices."""
    slot_count, nodes, outputs = structure
    graph = opwire.Graph()
    names = [graph.input(str(slot)) for slot in range(slot_count)]
    for index, (op, attrs, inputs, output_count, is_vjp) in enumerate(nodes):
        results = [str(len(names) + offset) for offset in range(output_count)]
        operands = [names[slot] for slot in inputs]
        graph.node(op, operands, dict(attrs), outputs=results, name=str(index), vjp=is_vjp)
        names += results
    graph.output(*(names[slot] for slot in outputs))
    return graph
