"""Calls whose tensors travel both ways, beside PyTorch's RPC and a bare socket."""

from typing import Any

import opwire
from context import Context
from cpp_client import digest_disagreement, run_cpp
from report import Row, Table
from stopwatch import turn_of
from torch_rpc import NAME, start_rpc_peer
from workloads import Case, Problem, load_cases

# The cases that do so little arithmetic that a socket's echo is a fair limit, and their targets.
_ECHO_TARGETS = {
    "tiny_relu": ("A tiny call from C++", 1 / 3),
    "relu_64MiB": ("A 64 MiB relu from C++", 0.7),
}


def run(context: Context) -> None:
    on_cpu = context.settings.device == "cpu"
    python = Table("Round trips from Python", NAME, *((1.6, 0.8) if on_cpu else (None, None)))
    cpp = Table("Round trips from C++", NAME, 2.5 if on_cpu else 2)
    rows = []
    for case in load_cases(context.settings, "round_trip"):
        python_row, cpp_row, echo_seconds = _measure(context, case)
        context.report.add(python, python_row)
        rows.append((cpp_row, echo_seconds))
    for row, _ in rows:
        context.report.add(cpp, row)
    for row, echo_seconds in rows:
        if on_cpu and row.name in _ECHO_TARGETS:
            title, target = _ECHO_TARGETS[row.name]
            table = Table(title, "a bare socket's echo", target, charted=False)
            context.report.add(table, Row(row.name, row.ours, echo_seconds))


def _measure(context: Context, case: Case) -> tuple[Row, Row, float]:
    peer = context.shared(start_rpc_peer)
    problem = Problem(case)
    inputs, grads, device = problem.inputs(), problem.output_grads(), context.settings.device
    cpp_runs: list[dict[str, Any]] = []

    def from_python() -> opwire.Result:
        return context.client.run(case.op, inputs, case.attrs, output_grads=grads, device=device)

    def from_cpp(seconds: float) -> float:
        cpp_runs.append(run_cpp(context, case.name, seconds))
        return float(cpp_runs[-1]["seconds"])

    result = from_python()
    disagreement = problem.disagreement(result.outputs, result.grads)
    python_time, peer_time, cpp_time = context.stopwatch.compare(
        turn_of(from_python), turn_of(lambda: peer.call(problem)), from_cpp, length=3
    )
    cpp_disagreement = digest_disagreement(case, cpp_runs[-1])
    return (
        Row(case.name, python_time, peer_time, kernels=result.kernels, disagreement=disagreement),
        Row(case.name, cpp_time, peer_time, disagreement=cpp_disagreement),
        min(figures["echo_seconds"] for figures in cpp_runs),
    )
