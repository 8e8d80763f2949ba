"""The resident suite on a GPU: the same cases at a larger batch, in server time."""

import math
import statistics
from typing import Any

import opwire
from context import Context
from gpu_plans import GPU_BATCH_FACTOR
from gpu_timing import time_server, time_torch
from machine import Peak, measure_peak
from report import Row, Table
from torch_ops import evaluate
from workloads import TORCH_TYPES, Case, Problem


def run_variants(context: Context, variants: list[tuple[Case, str]]) -> None:
    for dtype in context.settings.dtype:
        title = f"Resident ops with gradients, {dtype}, at {GPU_BATCH_FACTOR}× the batch"
        table = Table(title, "eager PyTorch", mean_target=2, worst_target=0.9)
        peak = measure_peak(context, TORCH_TYPES[dtype])
        print(f"\nPeak for {dtype}: {peak.flops / 1e12:.0f} TFLOP/s,", end=" ")
        print(f"a copy moves {peak.bytes_per_second / 1e9:.0f} GB/s")
        shares = []
        for case, layout in variants:
            name = f"{case.name} {layout}".strip()
            row, share = _measure(context, name, Problem(case, dtype, layout, "cuda"), peak)
            if "conv" not in case.op and case.op != "matmul":
                row.note = f"{share:.0%} of a copy's bandwidth "
                shares.append(share)
            context.report.add(table, row)
        if shares:
            print(f"  Memory-bound ops: median {statistics.median(shares):.0%},", end=" ")
            print(f"least {min(shares):.0%} of a copy's bandwidth; target 70%")


def _measure(context: Context, name: str, problem: Problem, peak: Peak) -> tuple[Row, float]:
    """Also returns the share of a copy's bandwidth that the call reaches."""
    client, case = context.client, problem.case
    count = 10 if context.settings.quick else 30

    # Each side repeats the case's batch on the card, and only the last repetition is compared.
    def repeat(tensor: opwire.Tensor) -> Any:
        copies = [tensor] * GPU_BATCH_FACTOR
        return client.run("concat", copies, {"axis": 0}, keep=True, device="gpu").outputs[0]

    def fetch_last(tensor: opwire.Tensor) -> Any:
        size = tensor.shape[0]
        attrs = {"axes": 0, "starts": size - size // GPU_BATCH_FACTOR, "ends": size}
        return client.run("slice", [tensor], attrs, device="gpu").outputs[0]

    x, *parameters = client.put_many(problem.inputs(), device="gpu")
    inputs = [repeat(x), *parameters]
    grads = [repeat(grad) for grad in client.put_many(problem.output_grads(), device="gpu")]

    def run_ours() -> opwire.Result:
        return client.run(
            case.op, inputs, problem.attrs, output_grads=grads, keep=True, device="gpu"
        )

    result = run_ours()
    outputs = result.outputs[:1] if case.op == "batch_norm" else result.outputs
    parameter_grads = [grad.numpy() / GPU_BATCH_FACTOR for grad in result.grads[1:] if grad]
    disagreement = problem.disagreement(
        [*map(fetch_last, outputs)], [*map(fetch_last, result.grads[:1]), *parameter_grads]
    )
    touched = filter(None, [*inputs, *grads, *result.outputs, *result.grads])
    traffic = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in touched)
    result.free()

    tensors = [problem.repeat_batch(problem.tensors[0], GPU_BATCH_FACTOR), *problem.tensors[1:]]
    output_grad = problem.output_grad
    if output_grad is not None:
        output_grad = problem.repeat_batch(output_grad, GPU_BATCH_FACTOR)
    our_time = time_server(run_ours, count)
    peer_time = time_torch(lambda: evaluate(case.op, case.attrs, tensors, output_grad), count)
    floor = peak.floor(problem.operations() * GPU_BATCH_FACTOR, traffic)
    # Batch statistics cannot do with less: x, then x, y and dy, then x, dy and dx.
    needed_traffic = traffic * (7 / 4 if case.op == "batch_norm" else 1)
    row = Row(name, our_time, peer_time, floor, result.kernels, disagreement)
    return row, needed_traffic / our_time / peak.bytes_per_second
