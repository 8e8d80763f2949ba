"""Builds graphs of ops."""

from collections.abc import Sequence

from opwire._attributes import Attributes, encode_attributes
from opwire.v1 import opwire_pb2 as pb


class Graph:
    """Ops wired together, to run in one call. Values are known by their names.

        graph = opwire.Graph()
        features = graph.op("conv2d", [graph.input("x"), graph.input("w")], {"strides": 2})
        graph.output(graph.op("relu", [features], name="y"))

    Each call fixes the shapes and types, and the server checks the wiring. One thread at a time
    may change a Graph.
    """

    def __init__(self) -> None:
        self.message = pb.Graph()

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.message.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.message.outputs)

    def input(self, name: str) -> str:
        """Adds the next input, and returns its name."""
        self.message.inputs.append(name)
        return name

    def op(
        self, op: str, inputs: Sequence[str], attrs: Attributes | None = None, *, name: str = ""
    ) -> str:
        """Adds a node, and returns the name of its first output: `name`, or a new one."""
        name = name or f"{op}#{len(self.message.nodes)}"
        self.node(op, inputs, attrs, outputs=[name])
        return name

    def node(
        self,
        op: str,
        inputs: Sequence[str],
        attrs: Attributes | None = None,
        *,
        outputs: Sequence[str],
        name: str = "",
        vjp: bool = False,
    ) -> list[str]:
        """Adds a node with several outputs, and returns their names. Errors quote `name`.

        With `vjp`, the last input is the gradient of the op's first output, and the outputs are
        the gradients of its differentiable inputs.
        """
        node = pb.Node(name=name, op=op, inputs=_names(inputs), outputs=_names(outputs), vjp=vjp)
        encode_attributes(attrs or {}, node)
        self.message.nodes.append(node)
        return list(node.outputs)

    def output(self, *names: str) -> None:
        """Makes these values the next outputs."""
        self.message.outputs.extend(names)


def _names(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
