"""Graphs as plain data, for the server to run and for opwire-plan to count."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import opwire

_BUILT_SERVER = Path(__file__).resolve().parents[1] / "build/release/bin/opwire-server"


@dataclass
class GraphCase:
    """The gradients are those of the first output."""

    inputs: list[dict[str, Any]] = field(default_factory=list)
    nodes: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def add_input(self, name: str, shape: Sequence[int], dtype: str, *, has_gradient: bool) -> str:
        self.inputs.append(
            {"name": name, "shape": list(shape), "dtype": dtype, "has_gradient": has_gradient}
        )
        return name

    def add_node(
        self, op: str, inputs: Sequence[str], attrs: dict[str, Any] | None = None, count: int = 1
    ) -> list[str]:
        """Returns the names of its `count` outputs."""
        outputs = [f"{op}#{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append({"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs or {}})
        return outputs

    def make_graph(self) -> opwire.Graph:
        graph = opwire.Graph()
        for entry in self.inputs:
            graph.input(entry["name"])
        for node in self.nodes:
            graph.node(node["op"], node["inputs"], node["attrs"], outputs=node["outputs"])
        graph.output(*self.outputs)
        return graph


def make_op_case(
    op: str, shapes: Sequence[Sequence[int]], attrs: dict[str, Any], dtype: str, layout: str = ""
) -> GraphCase:
    """One op with all of its gradients. `shapes` have their channels first."""
    if layout == "last":
        (batch, channels, *space), *rest = shapes
        shapes, attrs = [[batch, *space, channels], *rest], attrs | {"data_format": "NHWC"}
    case = GraphCase()
    inputs = [
        case.add_input(f"x{index}", shape, dtype, has_gradient=index < 3)
        for index, shape in enumerate(shapes)
    ]
    case.outputs = case.add_node(op, inputs, attrs, count=2 if op.startswith("max_") else 1)
    return case


def plan_cases(
    cases: Sequence[GraphCase], source_directory: Path | None = None
) -> list[dict[str, Any]]:
    """What a GPU would launch and move for each case; see plan.cc."""
    program = Path(os.environ.get("OPWIRE_SERVER", _BUILT_SERVER)).with_name("opwire-plan")
    flags = ["--sources", str(source_directory)] if source_directory else []
    lines = "".join(json.dumps(asdict(case)) + "\n" for case in cases)
    report = subprocess.check_output([program, *flags], input=lines, text=True)
    return [json.loads(line) for line in report.splitlines()]


def make_residual_blocks(nodes: int) -> opwire.Graph:
    graph = opwire.Graph()
    x, weight, *statistics = map(graph.input, ("x", "weight", "scale", "bias", "mean", "variance"))
    for _ in range(nodes // 4):
        y = graph.op("conv2d", [x, weight], {"paddings": 1})
        y = graph.op("batch_norm", [y, *statistics], {"is_test": False})
        x = graph.op("relu", [graph.op("add", [x, y])])
    graph.output(x)
    return graph
