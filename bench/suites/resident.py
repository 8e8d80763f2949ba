"""Forward and gradients on tensors that stay on the server, beside PyTorch in this process."""

import math

import numpy as np

import opwire
from context import Context
from machine import Peak, measure_peak
from report import Row, Table
from stopwatch import turn_of
from suites.gpu_resident import run_variants
from torch_ops import evaluate
from workloads import TORCH_TYPES, Problem, load_cases


def run(context: Context) -> None:
    settings = context.settings
    variants = [
        (case, layout)
        for case in load_cases(settings, "resident")
        for layout in (settings.layout if case.has_layout else [""])
    ]
    if not variants:
        return
    if settings.device == "gpu":
        run_variants(context, variants)
        return
    latency = _tiny_call_seconds(context)
    for dtype in settings.dtype:
        table = Table(f"Resident ops with gradients, {dtype}", "PyTorch in-process")
        if dtype == "f32":
            table.mean_target, table.worst_target, table.latency_aside = 2.5, 0.85, latency
        else:
            table.mean_target, table.worst_target = 1.5, 0.5
        peak = measure_peak(context, TORCH_TYPES[dtype])
        rates = f"{peak.flops / 1e9:.0f} GFLOP/s, {peak.bytes_per_second / 1e9:.0f} GB/s"
        print(f"\nPeak for {dtype}: {rates}")
        for case, layout in variants:
            name = f"{case.name} {layout}".strip()
            context.report.add(table, _measure(context, name, Problem(case, dtype, layout), peak))


def _tiny_call_seconds(context: Context) -> float:
    client, device = context.client, context.settings.device
    x = client.put(np.ones(1, np.float32), device=device)
    return context.stopwatch.time(lambda: client.run("relu", [x], keep=True, device=device))


def _measure(context: Context, name: str, problem: Problem, peak: Peak) -> Row:
    client, device, case = context.client, context.settings.device, problem.case
    inputs = client.put_many(problem.inputs(), device=device)
    grads = client.put_many(problem.output_grads(), device=device) if case.grad else []

    def ours() -> opwire.Result:
        return client.run(
            case.op, inputs, problem.attrs, output_grads=grads, keep=True, device=device
        )

    result = ours()
    disagreement = problem.disagreement(result.outputs, result.grads)
    touched = filter(None, [*inputs, *grads, *result.outputs, *result.grads])
    traffic = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in touched)
    result.free()

    def peer() -> None:
        evaluate(case.op, case.attrs, problem.tensors, problem.output_grad)

    our_time, peer_time = context.stopwatch.compare(turn_of(ours), turn_of(peer))
    floor = peak.floor(problem.operations(), traffic)
    return Row(name, our_time, peer_time, floor, result.kernels, disagreement)
