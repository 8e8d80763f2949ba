"""Converts between NumPy's arrays and the protocol's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from opwire._errors import invalid
from opwire.v1 import opwire_pb2 as pb

Array: TypeAlias = NDArray[Any]

bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

DTYPES: dict[pb.DType, np.dtype[Any]] = {
    pb.F64: np.dtype("<f8"),
    pb.F32: np.dtype("<f4"),
    pb.F16: np.dtype("<f2"),
    pb.BF16: bfloat16,
    pb.I8: np.dtype("i1"),
    pb.I16: np.dtype("<i2"),
    pb.I32: np.dtype("<i4"),
    pb.I64: np.dtype("<i8"),
    pb.U8: np.dtype("u1"),
    pb.BOOL: np.dtype("?"),
}
_WIRE_TYPES = {dtype: wire_type for wire_type, dtype in DTYPES.items()}


class TensorSpec(NamedTuple):
    """A tensor's shape and type without its elements, for `Client.validate`."""

    shape: Sequence[int]
    dtype: DTypeLike


def wire_type(dtype: np.dtype[Any], label: str) -> pb.DType:
    found = _WIRE_TYPES.get(dtype) or _WIRE_TYPES.get(dtype.newbyteorder("<"))
    if found is None:
        known = ", ".join(known.name for known in _WIRE_TYPES)
        raise invalid(f"{label} holds {dtype}; convert it with astype() to one of {known}")
    return found


def as_array(value: Any, label: str) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(f"NumPy cannot read {label}: {error}") from error


def byte_view(dense: Array) -> memoryview:
    """The bytes of a row-major array. The buffer protocol alone refuses bfloat16."""
    return dense.reshape(-1).view(np.uint8).data
