"""Separates a trace's sizes from its structure, so that one program serves every size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import opwire
from opwire.torch._lazy.nodes import Fragment, Node, Record

_PARAMETER_NAMES = frozenset({"shape", "starts", "ends", "start", "end", "size", "value", "k"})


class Templates(NamedTuple):
    fragments: dict[Fragment, Fragment]
    """For each of a trace's fragments in order of first use, one with parameters for its sizes."""
    parameters: list[Any]


def make_templates(records: Sequence[Record]) -> Templates:
    """Equal values share a parameter, so that equal nodes stay equal."""
    parameters: dict[Any, opwire.Parameter] = {}

    def get_parameter(name: str, value: Any) -> Any:
        if name not in _PARAMETER_NAMES or not isinstance(value, (tuple, int)):
            return value
        return parameters.setdefault(value, opwire.Parameter(len(parameters)))

    fragments = {}
    for fragment in dict.fromkeys([record[0] for record in records]):
        nodes = [
            node._replace(
                attrs=tuple([(name, get_parameter(name, value)) for name, value in node.attrs])
            )
            for node in fragment.nodes
        ]
        fragments[fragment] = Fragment(fragment.name, tuple(nodes), tuple(fragment.outputs))
    return Templates(fragments, list(parameters))


def renumber_parameters(nodes: list[Node]) -> list[int]:
    """Numbers those that `nodes` use from 0, and returns their earlier indices."""
    parameters: dict[int, opwire.Parameter] = {}
    rewritten: dict[int, tuple[Any, ...]] = {}

    def renumber(value: Any) -> Any:
        if not isinstance(value, opwire.Parameter):
            return value
        return parameters.setdefault(value.index, opwire.Parameter(len(parameters)))

    for index, node in enumerate(list(nodes)):
        if not node.attrs:
            continue
        attrs = rewritten.get(id(node.attrs))
        if attrs is None:
            attrs = tuple([(name, renumber(value)) for name, value in node.attrs])
            rewritten[id(node.attrs)] = attrs
        nodes[index] = Node(node.op, attrs, *node[2:])
    return list(parameters)
