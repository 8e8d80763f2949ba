"""Runs opwire-bench, which times calls from the C++ client."""

import json
import math
import subprocess
from typing import Any

import torch

from context import Context, plain_environment
from torch_ops import evaluate
from workloads import Case

_OUTPUT_GRAD_FILL, _DIGEST_FILL = 8, 9


def run_cpp(context: Context, name: str, seconds: float) -> dict[str, Any]:
    """The figures for one round-trip case, for `pipelined` or for `under_load`."""
    settings, server = context.settings, context.server
    command = [str(server.program.with_name("opwire-bench")), "--address", server.address]
    command += ["--workloads", str(settings.workloads), "--device", settings.device]
    command += ["--seconds", str(seconds), "--only", name]
    figures = json.loads(subprocess.check_output(command, env=plain_environment()))
    selected: dict[str, Any] = figures.get(name) or figures["round_trip"][0]
    return selected


def digest_disagreement(case: Case, figures: dict[str, Any]) -> str | None:
    """Checks the program's digests of its results against PyTorch's, on the same data."""
    inputs = [_fill(number, shape) for number, shape in enumerate(case.inputs)]
    if case.op == "batch_norm":
        inputs[4].abs_()
    results = evaluate(case.op, case.attrs, inputs, None)
    digests = figures["output_digests"][: len(results)]
    if case.grad:
        results = evaluate(case.op, case.attrs, inputs, _fill(_OUTPUT_GRAD_FILL, results[0].shape))
        digests += figures["grad_digests"]
    for number, (digest, result) in enumerate(zip(digests, results, strict=True)):
        terms = result.double().mul_(_fill(_DIGEST_FILL, result.shape))
        # The terms mostly cancel, so the error is measured against their norm, not their sum.
        if not abs(digest - terms.sum()) <= 1e-4 * terms.norm():
            return f"the digest of result {number} is {digest}, not {terms.sum()}"
    return None


def _fill(number: int, shape: list[int] | torch.Size) -> torch.Tensor:
    period, count = 65521, math.prod(shape)
    i = torch.arange(period)
    values = ((31 * i * i + 7919 * i + 104729 * number) % period % 257 - 128) / 16
    return values.repeat(count // period + 1)[:count].reshape(shape)
