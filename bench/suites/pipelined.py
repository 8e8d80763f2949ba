"""Tiny ops with many in flight, beside PyTorch's rpc_async."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from context import Context
from cpp_client import run_cpp
from report import Row, Table
from stopwatch import Turn
from torch_rpc import start_rpc_peer
from workloads import Case, Problem

_CASE = Case("pipelined", "relu", [[32]], {}, grad=False)
_IN_FLIGHT = 256


def run(context: Context) -> None:
    if not context.settings.selects(_CASE.name):
        return
    peer = context.shared(start_rpc_peer)
    problem = Problem(_CASE)
    inputs, device = problem.inputs(), context.settings.device

    def submit() -> Any:
        return context.client.submit(_CASE.op, inputs, device=device)

    cpp_time, python_time, peer_time = context.stopwatch.compare(
        lambda seconds: 1 / run_cpp(context, "pipelined", seconds)["ops_per_second"],
        _pipeline(lambda: submit().result),
        _pipeline(lambda: peer.submit(problem).wait),
        length=5,
    )
    disagreement = problem.disagreement(submit().result().outputs, [])
    for language, seconds, target in (("Python", python_time, None), ("C++", cpp_time, 10)):
        table = Table(f"Pipelined tiny ops from {language}", "rpc_async over TCP", target)
        note = f"{1 / seconds:,.0f} against {1 / peer_time:,.0f} ops a second"
        context.report.add(
            table, Row(_CASE.name, seconds, peer_time, disagreement=disagreement, note=note)
        )


def _pipeline(submit: Callable[[], Callable[[], object]]) -> Turn:
    """`submit` starts a call, and returns the function that waits for it."""

    def turn(seconds: float) -> float:
        start, finished = time.perf_counter(), 0
        waits = deque(submit() for _ in range(_IN_FLIGHT))
        while waits:
            waits.popleft()()
            finished += 1
            if time.perf_counter() < start + seconds:
                waits.append(submit())
        return (time.perf_counter() - start) / finished

    return turn
