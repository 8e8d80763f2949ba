"""Median times on a GPU: the server's own for opwire, and the card's for PyTorch."""

import itertools
import statistics
from collections.abc import Callable

import torch

import opwire


def time_server(call: Callable[[], opwire.Result], count: int) -> float:
    """From the start of queueing a call's kernels to their end, one call at a time."""
    times = []
    for _ in range(count + 3):
        result = call()
        times.append(result.timing.compute)
        result.free()
    return statistics.median(times[3:])


def time_torch(call: Callable[[], object], count: int) -> float:
    """Calls run back to back, which hides Python's time wherever the card is the slower one."""
    events = [torch.Event("cuda", enable_timing=True) for _ in range(count + 4)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events[3:])]
    return statistics.median(times) / 1e3
