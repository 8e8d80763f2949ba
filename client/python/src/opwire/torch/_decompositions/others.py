"""Factories, loss scaling, and the ops whose decompositions in PyTorch call themselves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwire.torch._aten.table import aten
from opwire.torch._decompositions.table import decomposes

_MAX_RESIZED_LENGTH = 4096


@decomposes(aten.equal)
def are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposes(aten.eye.m_out)
def make_identity(row_count: int, column_count: int, *, out: Tensor) -> Tensor:
    rows, columns = (torch.arange(count, device=out.device) for count in (row_count, column_count))
    return out.resize_(row_count, column_count).copy_(rows.unsqueeze(1) == columns)


decomposes(aten.eye.out)(lambda count, out: make_identity(count, count, out=out))


@decomposes(aten.arange.start_out)
def make_range(start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    numbers = torch.arange(start, end, step, dtype=out.dtype, device=out.device)
    return out.resize_(numbers.shape).copy_(numbers)


def _compute_resize_weights(
    op: Any, x: Tensor, sizes: Sequence[int], *options: Any
) -> list[Tensor]:
    """The filter is a matrix for each axis, which the CPU's kernel gives."""
    aligns_corners, *factors = *options, None, None
    dtype, weights = torch.promote_types(x.dtype, torch.float32), []
    for old_size, size, factor in zip(x.shape[2:], sizes, factors, strict=False):
        impulses = torch.eye(old_size, dtype=dtype, device="cpu").view(old_size, 1, 1, old_size)
        responses = op(impulses, [1, size], aligns_corners, None, factor)
        weights.append(responses.view(old_size, size).to(x.device))
    return weights


def _resize_smoothly(op: Any, x: Tensor, *arguments: Any) -> Any:
    if not x.is_floating_point() or max(x.shape[2:]) > _MAX_RESIZED_LENGTH:
        return NotImplemented
    rows, columns = _compute_resize_weights(op, x, *arguments)
    return (rows.T @ (x.to(rows.dtype) @ columns)).to(x.dtype)


def _differentiate_resize(op: Any, dy: Tensor, sizes: Any, shape: Any, *options: Any) -> Any:
    if max(shape[2:]) > _MAX_RESIZED_LENGTH:
        return NotImplemented
    rows, columns = _compute_resize_weights(op, dy.new_empty(shape), sizes, *options)
    return (rows @ dy.to(rows.dtype) @ columns.T).to(dy.dtype)


for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _op = getattr(aten, _name).default
    decomposes(_op)(partial(_resize_smoothly, _op))
    decomposes(getattr(aten, f"{_name}_backward").default)(partial(_differentiate_resize, _op))


@decomposes(aten.linspace.out)
def make_linear_steps(start: float, end: float, count: int, *, out: Tensor) -> Any:
    if count < 0 or isinstance(start + end, complex) or out.dtype is torch.bool:
        return NotImplemented
    if not out.is_floating_point():
        start, end = int(start), int(end)
    steps = torch.arange(count, dtype=torch.float64, device=out.device)
    step = (end - start) / max(count - 1, 1)
    # Each half counts from its own end, which is therefore exact.
    numbers = torch.where(
        steps < max(count // 2, 1), start + steps * step, end - (count - 1 - steps) * step
    )
    return out.resize_(count).copy_(numbers)


@decomposes(aten.logspace.out)
def make_geometric_steps(
    start: float, end: float, count: int, base: float = 10, *, out: Tensor
) -> Any:
    if not out.is_floating_point():
        return NotImplemented
    exponents = torch.linspace(start, end, count, dtype=torch.float64, device=out.device)
    return out.resize_(count).copy_(base**exponents)


@decomposes(aten.roll)
def roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Any:
    if not x.numel() or len(shifts) != max(len(axes), 1):
        return x if not x.numel() else NotImplemented
    if not axes:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[axis]], axis)[::-1], axis)
    return x


@decomposes(aten.addbmm)
def add_products(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@decomposes(aten.hardshrink_backward, aten.softshrink_backward)
def differentiate_shrink(dy: Tensor, x: Tensor, threshold: float) -> Tensor:
    return dy.masked_fill(x.abs() <= threshold, 0)


@decomposes(aten._efficientzerotensor)
def make_zeros(shape: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(shape, **options)


@decomposes(aten._assert_async)
def assert_condition(condition: Tensor, message: str = "") -> None:
    """Reads the condition, so the error is raised at the line that made it."""
    if not condition.item():
        raise RuntimeError(message or "Expected Tensor with single nonzero value, but got zero")


@decomposes(aten.logcumsumexp)
def scan_log_sum(x: Tensor, axis: int) -> Tensor:
    if not x.dim():
        return x
    sums = x.movedim(axis, -1).double()
    for span in (1 << level for level in range(max(sums.shape[-1] - 1, 0).bit_length())):
        sums = torch.cat([sums[..., :span], sums[..., span:].logaddexp(sums[..., :-span])], -1)
    return sums.movedim(-1, axis).to(x.dtype)


@decomposes(aten._amp_foreach_non_finite_check_and_unscale_)
def unscale_gradients(gradients: Sequence[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_((gradient * 0).sum().isnan(), 1)
        gradient.mul_(inverse_scale.reshape(()))


@decomposes(aten._amp_update_scale_)
def update_scale(
    scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_overflow = found.reshape(()) != 0
    is_due = (streak + 1 == interval) & ~has_overflow
    grown = scale * growth
    scale.copy_(
        torch.where(
            has_overflow, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)
        )
    )
    streak.copy_(torch.where(has_overflow | is_due, 0, streak + 1))
    return scale
