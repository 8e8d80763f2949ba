"""What a device tensor is made of: a view of a storage, which holds an immutable value."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import opwire
from opwire._arrays import Array, bfloat16

# What the server calls each type. Tensors of the other types stay in this process.
TYPE_NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "bool",
}
# Up to this size, a value that this process has seen stays here too.
SMALL_BYTES = 256 << 10
CPU = torch.device("cpu")


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @classmethod
    def make_contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> Layout:
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), 0, dtype)

    @classmethod
    def make_dense(cls, tensor: torch.Tensor) -> Layout:
        """The tensor's own strides if they are dense, and otherwise contiguous ones."""
        layout = cls(tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)
        return layout if layout.is_dense() else cls.make_contiguous(tensor.shape, tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def compute_storage_bytes(self) -> int:
        """The size of the smallest storage that holds it."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in self.zip_axes())
        return (self.offset + last + 1) * self.dtype.itemsize

    def zip_axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def is_dense(self) -> bool:
        """Whether it is a permutation of a contiguous layout."""
        expected_stride = 1
        for stride, size in sorted((stride, size) for size, stride in self.zip_axes() if size > 1):
            if stride != expected_stride:
                return 0 in self.shape
            expected_stride *= size
        return True

    def covers(self, storage_bytes: int) -> bool:
        return self.offset == 0 and self.nbytes == storage_bytes and self.is_dense()


class Value:
    """The elements of a storage at one time: pending, on a server, in this process, or failed.

    They are row-major in `layout.shape`. The strides only say how views address them.
    Guarded by the recorder's lock.
    """

    host: torch.Tensor | None = None  # never written to
    tensor: opwire.Tensor | None = None
    error: Exception | None = None
    trace: Any = None
    """The trace that is to compute it, until its request has ended."""
    server: Any = None
    """The server that holds it, or should."""
    owner: Callable[[], Storage | None] | None = None
    previous: Value | None = None
    """While it is pending: what its storage returns to if it fails."""
    compute_locally: Callable[[], torch.Tensor] | None = None
    local_depth = 0
    """The length of the chain of ops behind `compute_locally`."""
    origin: Any = None
    """A request that can be repeated, should the server lose the value."""
    keeps_host = False
    is_channel_last = False
    """Whether a server holds it with axis 1 moved last."""
    is_random_state = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @classmethod
    def from_host(cls, host: torch.Tensor, layout: Layout | None = None) -> Value:
        """Takes over `host`, which is contiguous."""
        value = cls(layout or Layout.of(host))
        value.host = host
        return value

    def is_live(self) -> bool:
        """Whether a tensor can still read it."""
        storage = self.owner and self.owner()
        return storage is not None and storage.value is self

    def is_resident(self) -> bool:
        return self.tensor is not None and self.tensor.alive


class Storage:
    """The state behind a device storage. A write replaces the value, so every view sees it."""

    __slots__ = ("__weakref__", "nbytes", "value")

    def __init__(self, nbytes: int, value: Value | None = None) -> None:
        self.nbytes = nbytes
        self.value = value  # None until it is first written
        if value is not None:
            value.owner = weakref.ref(self)

    @property
    def layout(self) -> Layout | None:
        return None if self.value is None else self.value.layout

    def assign(self, value: Value) -> None:
        value.owner = weakref.ref(self)
        self.value = value


def copy_host_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, contiguous copy of a CPU tensor."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor.detach())


def snapshot_tensor(tensor: torch.Tensor) -> Value:
    return Value.from_host(copy_host_tensor(tensor), Layout.make_dense(tensor))


def build_host_storage(
    host: torch.Tensor | None, layout: Layout | None, nbytes: int
) -> torch.UntypedStorage:
    """New memory with a value's elements where its layout puts them; zeros without one."""
    if host is None or layout is None:
        return torch.zeros(nbytes, dtype=torch.uint8, device=CPU).untyped_storage()
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=CPU)
    return tensor.copy_(host).untyped_storage()


def view_host_storage(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=CPU)
    return tensor.set_(storage, layout.offset, layout.shape, layout.strides)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16)
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)
