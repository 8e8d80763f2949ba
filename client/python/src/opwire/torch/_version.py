"""Rejects an unsupported PyTorch on import, before any other module uses its API."""

import torch

# Older versions cannot register a device from Python.
MIN_TORCH_VERSION = (2, 10)

# Release numbers only, so that pre-releases such as NVIDIA's 2.10.0a0 pass.
if tuple(map(int, torch.__version__.split(".")[:2])) < MIN_TORCH_VERSION:
    _minimum = ".".join(map(str, MIN_TORCH_VERSION))
    raise ImportError(
        f"opwire.torch needs PyTorch {_minimum} or later, but {torch.__version__} is installed; "
        f"upgrade with: pip install 'torch>={_minimum}'"
    )
