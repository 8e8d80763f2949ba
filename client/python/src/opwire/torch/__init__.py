"""Registers the `opwire` device and compile backend with PyTorch. docs/torch.md is the manual."""

from opwire.torch import _version  # noqa: F401, I001 (it must come first)
from opwire.torch import _device, optim
from opwire.torch._connection import connect, get_stats, synchronize
from opwire.torch._lazy.server import Stats
from opwire.torch._module import RemoteModule, remote
from opwire.torch.optim import clip_grad_norm_

__all__ = [
    "RemoteModule",
    "Stats",
    "clip_grad_norm_",
    "connect",
    "get_stats",
    "optim",
    "remote",
    "synchronize",
]

_device.register()
