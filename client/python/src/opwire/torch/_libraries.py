"""Introduces the device to libraries that accept only the devices on a list of their own."""

import importlib
import importlib.util
from typing import Any

from opwire.torch import _backend

_KERNELS_MODULE = "kernels._internals.layer.kernelize"


def register_with_kernels() -> None:
    """Hugging Face's models ask `kernels` for faster layers whenever their mode changes.

    It has none for this device, and so keeps their own, once it accepts the device's name.
    """
    if importlib.util.find_spec("transformers") is None:
        return
    try:
        module: Any = importlib.import_module(_KERNELS_MODULE)
        validate = module._validate_device_type
    except (ImportError, AttributeError):
        return
    module._validate_device_type = lambda name: None if name == _backend.NAME else validate(name)
