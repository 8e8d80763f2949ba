"""Order statistics, searching, and sampling by rank."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwire.torch._aten.fused import ops
from opwire.torch._aten.table import aten
from opwire.torch._decompositions.selection import find_true_offsets
from opwire.torch._decompositions.table import decomposes


@decomposes(aten.unique_consecutive)
def find_runs(
    x: Tensor, has_inverse: bool = False, has_counts: bool = False, axis: int | None = None
) -> Any:
    if axis is not None and x.dim() != 1:
        return NotImplemented
    flat = x.reshape(-1)
    is_first = torch.ones_like(flat, dtype=torch.bool)
    is_first[1:] = flat[1:] != flat[:-1]
    starts = find_true_offsets(is_first)
    inverse = (is_first.cumsum(0) - 1).view(x.shape)
    counts = torch.cat([starts, starts.new_full([1], len(flat))]).diff()
    unused = starts.new_empty(0)
    return flat[starts], inverse if has_inverse else unused, counts if has_counts else unused


@decomposes(aten._unique2)
def find_unique(
    x: Tensor, _: bool = True, has_inverse: bool = False, has_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered, order = x.reshape(-1).sort()
    values, inverse, counts = find_runs(ordered, has_inverse, has_counts)
    if has_inverse:
        inverse = torch.empty_like(order).index_put_((order,), inverse).view(x.shape)
    return values, inverse, counts


decomposes(aten._unique)(lambda *args: find_unique(*args)[:2])


def _select_rank(x: Tensor, axis: int, ranks: Tensor, keeps_axis: bool) -> tuple[Tensor, Tensor]:
    values, indices = (each.gather(axis, ranks) for each in x.sort(axis))
    return (values, indices) if keeps_axis else (values.squeeze(axis), indices.squeeze(axis))


@decomposes(aten.kthvalue)
def find_kth(x: Tensor, k: int, axis: int = -1, keeps_axis: bool = False) -> Any:
    if not 0 < k <= (x.shape[axis] if x.dim() else 1):
        return NotImplemented
    ranks = torch.full_like(x.sum(axis, keepdim=True), k - 1, dtype=torch.int64)
    return _select_rank(x, axis, ranks, keeps_axis)


def _find_median(
    ignores_nan: bool, x: Tensor, axis: int | None = None, keeps_axis: bool = False
) -> Any:
    if not x.numel():
        return NotImplemented
    if axis is None:
        return _find_median(ignores_nan, x.reshape(-1), 0)[0]
    # NaN is sorted last, so the count of numbers is the rank of the first one.
    counts = x.isnan().logical_not().sum(axis, keepdim=True)
    ranks = (counts - 1).clamp(min=0) // 2
    if not ignores_nan:
        ranks = torch.where(counts < (x.shape[axis] if x.dim() else 1), counts, ranks)
    return _select_rank(x, axis, ranks, keeps_axis)


decomposes(aten.median)(partial(_find_median, False))
decomposes(aten.nanmedian)(partial(_find_median, True))


def _scan_extreme(is_better: Any, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Doubles the span that each element covers. The last NaN wins, or else the last extreme."""
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    values = x.movedim(axis, -1)
    indices = torch.arange(values.shape[-1], device=x.device).expand(values.shape)
    for span in (1 << level for level in range(max(values.shape[-1] - 1, 0).bit_length())):
        is_later = is_better(values[..., span:], values[..., :-span]) | values[..., span:].isnan()
        values, indices = (
            torch.cat([each[..., :span], each[..., span:].where(is_later, each[..., :-span])], -1)
            for each in (values, indices)
        )
    return values.movedim(-1, axis), indices.movedim(-1, axis)


decomposes(aten.cummax)(partial(_scan_extreme, torch.ge))
decomposes(aten.cummin)(partial(_scan_extreme, torch.le))


@decomposes(aten.searchsorted)
def search_sorted(
    bounds: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    x = (
        x
        if isinstance(x, Tensor)
        else torch.tensor(x, dtype=torch.result_type(bounds, x), device=bounds.device)
    )
    bounds = bounds if sorter is None else bounds.gather(-1, sorter)
    rows = x.reshape(-1) if bounds.dim() == 1 else x
    size = bounds.shape[-1]
    counts = torch.zeros_like(rows, dtype=torch.int64)
    for step in (1 << level for level in reversed(range(size.bit_length()))):
        probes = bounds.gather(-1, (counts + (step - 1)).clamp(max=size - 1))
        is_past = probes > rows if right or side == "right" else probes >= rows
        counts = torch.where(is_past | (counts + step > size), counts, counts + step)
    return counts.view(x.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.multinomial)
def sample_categories(
    weights: Tensor, count: int, has_replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """The k largest of weight / Exp(1) are k draws without replacement."""
    if weights.dim() not in (1, 2) or not 0 < count <= (
        math.inf if has_replacement else weights.shape[-1]
    ):
        raise RuntimeError(
            f"cannot draw {count} samples from weights of shape {list(weights.shape)}"
        )
    totals = weights.double().cumsum(-1)
    if has_replacement:
        shares = totals.new_empty(*weights.shape[:-1], count).uniform_(generator=generator)
        draws = search_sorted(totals, shares * totals[..., -1:], right=True)
    else:
        ranks = weights.double() / totals.new_empty(weights.shape).exponential_(generator=generator)
        draws = ranks.argmax(-1, keepdim=True) if count == 1 else ranks.topk(count).indices
    is_valid = (weights >= 0).all() & ((totals[..., -1] > 0) & (totals[..., -1] < math.inf)).all()
    message = "multinomial needs finite weights of at least 0, and one above 0 in each row"
    checked: Tensor = ops.check(draws, is_valid, message)
    return checked


@decomposes(aten.randperm.generator_out)
def permute_randomly(count: int, *, generator: Any, out: Tensor) -> Tensor:
    keys = out.new_empty(count, dtype=torch.float64).uniform_(generator=generator)
    return out.resize_(count).copy_(keys.argsort())
