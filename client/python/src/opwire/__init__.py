"""The Python client of opwire, a service that runs tensor ops for remote callers."""

import importlib
from types import ModuleType

from opwire._arrays import TensorSpec, bfloat16
from opwire._attributes import Parameter
from opwire._client import Client
from opwire._errors import Error
from opwire._graph import Graph
from opwire._resident import DefinedGraph, Tensor
from opwire._result import Result, Timing, Values

__version__ = "0.1.0"

__all__ = [
    "Client",
    "DefinedGraph",
    "Error",
    "Graph",
    "Parameter",
    "Result",
    "Tensor",
    "TensorSpec",
    "Timing",
    "Values",
    "bfloat16",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `opwire.torch` on first use, since PyTorch is optional and slow to load."""
    if name == "torch":
        return importlib.import_module("opwire.torch")
    raise AttributeError(f"module 'opwire' has no attribute {name!r}")
