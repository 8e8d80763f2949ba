"""Reads workloads.json, and gives opwire and PyTorch the same data for a case."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import opwire
from context import Settings
from gpu_plans import has_layout
from torch_ops import evaluate, forward

TORCH_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f64": torch.float64,
}
# The accuracy that docs/ops.md promises, as max|error| / max|reference|.
_TOLERANCES = {"f64": 1e-11, "f32": 5e-5, "f16": 2e-3, "bf16": 1.2e-2}


@dataclass
class Case:
    name: str
    op: str
    inputs: list[list[int]]
    attrs: dict[str, Any]
    grad: bool = True

    @property
    def has_layout(self) -> bool:
        return has_layout(self.op)


def load_cases(settings: Settings, section: str) -> list[Case]:
    cases = json.loads(settings.workloads.read_text()).get(section, [])
    return [Case(**case) for case in cases if settings.selects(case["name"])]


class Problem:
    """A case with random data in one type and layout."""

    def __init__(
        self, case: Case, dtype: str = "f32", layout: str = "first", device: str = "cpu"
    ) -> None:
        self.case = case
        self._dtype = dtype
        self._channel_last = layout == "last"
        self._generator = torch.Generator(device).manual_seed(0)
        self.attrs = case.attrs | ({"data_format": "NHWC"} if self._channel_last else {})
        self.tensors = [self._random(shape) for shape in case.inputs]
        if case.op == "batch_norm":
            self.tensors[4].abs_()
        # The shape comes from PyTorch, so that opwire refuses the call if it expects another.
        self._output_shape = forward(case.op, case.attrs, self._in_type(torch.float32))[0].shape
        self.output_grad = self._random(self._output_shape) if case.grad else None

    def inputs(self) -> list[NDArray[Any]]:
        x, *parameters = self.tensors
        return [to_array(self._as_stored(x)), *map(to_array, parameters)]

    def output_grads(self) -> list[NDArray[Any]]:
        return [] if self.output_grad is None else [to_array(self._as_stored(self.output_grad))]

    def repeat_batch(self, tensor: torch.Tensor, count: int) -> torch.Tensor:
        repeated = torch.cat([self._as_stored(tensor)] * count)
        return repeated.movedim(-1, 1) if self._channel_last else repeated

    def operations(self) -> int:
        """Floating-point operations, for the ops where they can outweigh memory traffic."""
        passes = 3 if self.case.grad else 1
        if "conv" in self.case.op:
            return passes * 2 * math.prod(self._output_shape) * math.prod(self.case.inputs[1][1:])
        if self.case.op == "matmul":
            return passes * 2 * math.prod(self._output_shape) * self.case.inputs[0][-1]
        return 0

    def disagreement(self, outputs: Sequence[Any], grads: Sequence[Any]) -> str | None:
        """Why opwire's results are wrong, if they are.

        PyTorch in f32 is quick, and usually close enough. Otherwise PyTorch in f64 decides.
        """
        if self.case.op == "batch_norm":
            outputs = outputs[:1]  # PyTorch's running variance is the unbiased one.
        ours = [np.asarray(value) for value in (*outputs, *grads) if value is not None]
        if self._dtype != "f64" and self._compare(ours, len(outputs), torch.float32) is None:
            return None
        return self._compare(ours, len(outputs), torch.float64)

    def _compare(self, ours: list[NDArray[Any]], outputs: int, dtype: torch.dtype) -> str | None:
        output_grad = None if self.output_grad is None else self.output_grad.to(dtype)
        theirs = evaluate(self.case.op, self.case.attrs, self._in_type(dtype), output_grad)
        for number, (array, reference) in enumerate(zip(ours, theirs, strict=True)):
            if number <= outputs:  # The outputs and the gradient of x have the layout.
                reference = self._as_stored(reference)
            if array.shape != reference.shape:
                return f"result {number} has shape {array.shape}, not {tuple(reference.shape)}"
            actual = _to_tensor(array).to(reference)
            error = float(actual.sub_(reference).abs_().max() / reference.abs().max())
            if not error <= (_TOLERANCES[self._dtype] if reference.is_floating_point() else 0):
                return f"result {number} is off by {error:.1e}"
        return None

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        tensor = torch.randn(shape, generator=self._generator, device=self._generator.device).to(
            TORCH_TYPES[self._dtype]
        )
        if self._channel_last and tensor.dim() > 2:
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        return tensor

    def _in_type(self, dtype: torch.dtype) -> list[torch.Tensor]:
        return [tensor.to(dtype) for tensor in self.tensors]

    def _as_stored(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1) if self._channel_last else tensor


def _to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == opwire.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.contiguous().view(torch.int16).numpy().view(opwire.bfloat16)
    return tensor.contiguous().numpy()
