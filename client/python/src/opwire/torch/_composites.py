"""Kernels above autograd, which keep an op whole or choose how it is differentiated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp
from torch import Tensor

from opwire.torch import _backend
from opwire.torch._aten.fused import ops
from opwire.torch._aten.table import aten
from opwire.torch._generator import uses_cpu_generator
from opwire.torch._lazy.values import TYPE_NAMES

_REDUCTIONS = ("none", "mean", "sum")


def _differentiate(
    function: Callable[..., Tensor], args: Any, needs_gradient: Any, dy: Tensor, creates_graph: bool
) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        # Views keep apart the gradients of one tensor in several roles.
        args = [
            x.view_as(x) if needed else x for x, needed in zip(args, needs_gradient, strict=True)
        ]
        y = function(*args)
    inputs = list(itertools.compress(args, needs_gradient))
    gradients = iter(torch.autograd.grad(y, inputs, dy, create_graph=creates_graph))
    return tuple(next(gradients) if needed else None for needed in needs_gradient)


def _make_function(name: str, decompose: Callable[..., Tensor], tensor_count: int) -> Any:
    """The operator `name`, made differentiable. A second derivative goes through `decompose`."""
    forward_op, backward_op = getattr(ops, name).default, getattr(ops, f"{name}_backward").default

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:tensor_count])
        ctx.options = args[tensor_count:]
        return forward_op(*args)

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        args = (*ctx.saved_tensors, *ctx.options)
        needs_gradient = ctx.needs_input_grad
        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy)
        if (creates_graph := torch.is_grad_enabled()) or is_batched:
            return _differentiate(decompose, args, needs_gradient, dy, creates_graph)
        gradients = backward_op(dy, *args)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return (*gradients, *[None] * (len(args) - len(gradients)))

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _decompose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    probability: float,
    is_causal: bool,
    scale: float,
) -> Tensor:
    if state is not None:
        raise NotImplementedError("attention with dropout has no second derivative on opwire")
    result: Tensor = aten.scaled_dot_product_attention.default.decompose(
        query, key, value, mask, probability, is_causal, scale=scale, enable_gqa=True
    )
    return result


def _decompose_cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None, reduction: str, *options: Any
) -> Tensor:
    result: Tensor = aten.cross_entropy_loss.default.decompose(
        logits, labels, weight, _REDUCTIONS.index(reduction), *options
    )
    return result


_Attention = _make_function("attention", _decompose_attention, tensor_count=5)
_CrossEntropy = _make_function("cross_entropy", _decompose_cross_entropy, tensor_count=3)


def _is_served(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point()
        and tensor.dtype in TYPE_NAMES
        and tensor.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _is_plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, has_groups: bool
) -> bool:
    """Whether the server takes the tensors as they are. PyTorch checks the others."""
    if not (query.dim() == key.dim() == value.dim() == 4 and all(map(_is_served, (query, value)))):
        return False
    batch, heads, row_count, depth = query.shape
    weights = (batch, heads, row_count, key.shape[2])
    return (
        query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device
        and key.shape[:3] == value.shape[:3]
        and (key.shape[0], key.shape[3]) == (batch, depth)
        and (heads % key.shape[1] == 0 if has_groups else heads == key.shape[1])
        and (
            mask is None
            or (
                mask.dtype in (torch.bool, query.dtype)
                and 2 <= mask.dim() <= 4
                and all(n in (1, m) for n, m in zip(mask.shape[::-1], weights[::-1], strict=False))
            )
        )
    )


def _remove_broadcast(mask: Tensor) -> Tensor:
    """An expanded mask would be written out in full."""
    if mask.requires_grad or all(mask.stride()):
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    probability: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = [each.unsqueeze(0) if query.dim() == 3 else each for each in (query, key, value)]
    if (
        not _is_plain_attention(*tensors, mask, enable_gqa)  # type: ignore[call-arg,arg-type]
        or (is_causal and mask is not None)
        or not 0 <= probability < 1
        or (probability and uses_cpu_generator.get())
    ):
        return aten.scaled_dot_product_attention.default.decompose(
            query, key, value, mask, probability, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    state = ops.random_state(query.detach()) if probability else None
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    mask = None if mask is None else _remove_broadcast(mask)
    result = _Attention.apply(*tensors, mask, state, probability, is_causal, scale)
    return result.squeeze(0) if query.dim() == 3 else result


def run_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    is_plain = (
        _is_served(logits)
        and 2 <= logits.dim() <= 8
        and labels.dtype is torch.int64
        and labels.shape == (logits.shape[0], *logits.shape[2:])
        and 0 <= smoothing <= 1
    ) and (
        weight is None
        or (weight.shape, weight.dtype, weight.requires_grad)
        == (logits.shape[1:2], logits.dtype, False)
    )
    run = _CrossEntropy.apply if is_plain else _decompose_cross_entropy
    return run(logits, labels, weight, _REDUCTIONS[reduction], ignore_index, smoothing)


def _add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def run_lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _add_bias(input_gates, input_bias) + _add_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def run_gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input = _add_bias(input_gates, input_bias).chunk(3, 1)
    from_hidden = _add_bias(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = ((from_input[i] + from_hidden[i]).sigmoid() for i in range(2))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return (hidden - candidate) * update + candidate, hidden.new_empty(0)


def run_weight_norm(direction: Tensor, magnitude: Tensor, axis: int = 0) -> Tensor:
    return direction * (magnitude / torch.norm_except_dim(direction, 2, axis))


def run_cdist(a: Tensor, b: Tensor, order: float, _: int | None) -> Any:
    """Takes the rows of `a` in blocks, which bounds the memory of an inference."""
    max_difference_count = 1 << 24
    blocks = a.split(max(max_difference_count // max(b.numel(), 1), 1), -2)
    differences = (block.unsqueeze(-2) - b.unsqueeze(-3) for block in blocks)
    return torch.cat([torch.linalg.vector_norm(each, order, -1) for each in differences], -2)


def run_grid_sampler(x: Tensor, grid: Tensor, mode: int, *options: Any) -> Any:
    y = torch._decomp.decomposition_table[aten.grid_sampler_2d.default](x, grid, mode, *options)
    # Nearest sampling gives `grid` a gradient of zeros, not none.
    is_nearest = mode == 1
    return y + grid[..., :0].sum() if is_nearest and grid.requires_grad else y


def register_composites() -> None:
    for op, kernel in {
        aten.scaled_dot_product_attention.default: run_attention,
        aten.cross_entropy_loss.default: run_cross_entropy,
        # Their gradients have no decomposition, so autograd sees the ops that these are made of.
        aten._weight_norm.default: run_weight_norm,
        aten._cdist_forward.default: run_cdist,
        aten.grid_sampler_2d.default: run_grid_sampler,
        # Off the CPU, recurrent layers call these.
        aten._thnn_fused_lstm_cell.default: run_lstm_cell,
        aten._thnn_fused_gru_cell.default: run_gru_cell,
    }.items():
        _backend.register_kernel(op, kernel, _backend.KEY, f"Autograd{_backend.KEY}")  # type: ignore[arg-type]
