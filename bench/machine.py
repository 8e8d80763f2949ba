"""Names the machine, and measures the rates that bound any kernel on it."""

import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from context import Context, Settings
from torch_ops import finish


class Peak(NamedTuple):
    flops: float
    bytes_per_second: float
    """Bytes read plus bytes written."""

    def floor(self, operations: float, traffic: float) -> float:
        """Seconds for the arithmetic at peak or one pass over memory, whichever is longer."""
        return max(operations / self.flops, traffic / self.bytes_per_second)


def describe_machine(settings: Settings) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        model[1] if model else platform.machine(),
        torch.backends.cpu.get_cpu_capability(),
        f"{settings.threads} threads",
        f"PyTorch {torch.__version__}",
    ]
    if settings.device == "gpu":
        parts.insert(0, torch.cuda.get_device_name())
    return ", ".join(parts)


def measure_peak(context: Context, dtype: torch.dtype) -> Peak:
    """The best of some dense products, and a large copy.

    A CPU is measured in f32. Its vectors hold half as many f64, and 16-bit types are widened.
    """
    device, time = context.settings.torch_device, context.stopwatch.time
    on_cpu = device == "cpu"
    side = 1024 if on_cpu else 8192
    slowdown = 2 if on_cpu and dtype == torch.float64 else 1
    if on_cpu:
        dtype = torch.float32
    a = torch.rand(side, side, dtype=dtype, device=device)
    flops = 2 * side**3 / time(lambda: finish(a @ a))
    if on_cpu:  # Which library comes closest to the peak depends on the processor.
        flops = max(flops, 2 * side**3 / time(lambda: a.numpy() @ a.numpy()))
        x = torch.rand(8, 30, 30, 128).movedim(-1, 1)
        weight = torch.rand(128, 3, 3, 128).movedim(-1, 1)
        operations = 2 * torch.conv2d(x, weight).numel() * weight[0].numel()
        flops = max(flops, operations / time(lambda: torch.conv2d(x, weight)))
    source, target = torch.ones(
        2, 64 << 20 if on_cpu else 1 << 30, dtype=torch.uint8, device=device
    )
    copy = time(lambda: finish(target.view(torch.int32).copy_(source.view(torch.int32))))
    return Peak(flops / slowdown, 2 * source.numel() / copy)
