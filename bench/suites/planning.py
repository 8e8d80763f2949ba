"""The time to plan a graph and its gradients, which should grow no faster than the graph."""

import numpy as np

from context import Context
from graphs import make_residual_blocks
from report import Row, Table

SIZES = (100, 1_000, 10_000)
_CHANNELS = 8


def run(context: Context) -> None:
    if not context.settings.selects("planning"):
        return
    table = Table("Planning", "linear growth from the smallest graph", charted=False)
    seconds = {size: _plan_seconds(context, size) for size in SIZES}
    for size in SIZES:
        linear = seconds[SIZES[0]] * size / SIZES[0]
        context.report.add(table, Row(f"{size:,} nodes", seconds[size], linear))


def _plan_seconds(context: Context, nodes: int) -> float:
    """The best of several batch sizes, each of which needs a plan of its own."""
    graph = context.client.define(make_residual_blocks(nodes))
    parameters = [np.ones((_CHANNELS, _CHANNELS, 3, 3), "f4"), *np.ones((4, _CHANNELS), "f4")]
    times = []
    for batch in range(1, 4):
        x = np.ones((batch, _CHANNELS, 4, 4), "f4")
        result = context.client.run(
            graph, [x, *parameters], output_grads=[x], device=context.settings.device
        )
        times.append(result.timing.plan)
    return min(times)
