"""The ops that one thread has recorded, and what becomes of them after a failure."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from opwire.torch._lazy import collector
from opwire.torch._lazy.nodes import Record
from opwire.torch._lazy.values import CPU, Value

# Half of what a server takes in one graph.
MAX_TRACE_NODES = 16384
_MAX_UPLOAD_BYTES = 1 << 30
_PRODUCT_OPS = ("conv", "matmul", "linear", "attention", "embedding")


@dataclasses.dataclass(eq=False)
class ThreadState:
    error: Exception | None = None
    """Of a failed request, until it has been raised in this thread."""


class TraceContents(NamedTuple):
    key: tuple[Any, ...]
    """Equal for traces that differ only in their input values."""
    slots: dict[Value, int]
    inputs: list[Value]
    outputs: list[Value]
    """The results that can still be read."""


class Trace:
    """Guarded by the recorder's lock."""

    def __init__(self, thread: ThreadState) -> None:
        self.thread = thread
        self.is_open = True
        self.records: list[Record] = []
        self.node_count = 0
        self.upload_bytes = 0
        self.outputs: list[Value] = []
        """Once it is sent. Later traces may read these, though no tensor can."""
        self._scalars: dict[tuple[float, torch.dtype], Value] = {}
        self._failure_count = 0
        collector.raise_threshold()

    def get_scalar(self, number: float, dtype: torch.dtype) -> Value:
        value = self._scalars.get((number, dtype))
        if value is None:
            host = torch.tensor(number, dtype=dtype, device=CPU)
            value = self._scalars[number, dtype] = Value.from_host(host)
        return value

    def is_full(self) -> bool:
        return (
            self.node_count + len(self.records) // 8 > MAX_TRACE_NODES
            or self.upload_bytes > _MAX_UPLOAD_BYTES
        )

    def clear(self) -> None:
        self.records, self.outputs, self._scalars = [], [], {}
        collector.restore_threshold()

    def list_contents(self) -> TraceContents:
        slots: dict[Value, int] = {}
        key: list[Any] = []
        inputs, outputs, earlier_outputs = [], [], set(self.outputs)
        for fragment, operands, results, _ in self.records:
            key.append(fragment)
            for value in operands:
                slot = slots.get(value)
                if slot is None:
                    slot = slots[value] = len(slots)
                    inputs.append(value)
                    if value.is_channel_last:
                        key.append(None)
                key.append(slot)
            for value in results:
                slots[value] = len(slots)
                # One has no owner yet if a signal handler reads in the middle of its op.
                if value.is_live() or value.owner is None or value in earlier_outputs:
                    outputs.append(value)
        return TraceContents(tuple(key), slots, inputs, outputs)

    def fail(self, error: Exception, index: int | None) -> None:
        """Leaves the records before the one at `index`, as an exception there would have.

        Without an index, as for a lack of memory, those are what prepares the weights.
        """
        self.thread.error = self.thread.error or error
        self._failure_count += index is None
        if self._failure_count > 1:
            self._discard(error, 0, keeps_constants=False)
        else:
            self._discard(error, self._find_first_product() if index is None else index)

    def fail_dependents(self) -> Exception | None:
        """Discards the records from the first one that reads a failed value on."""
        for index, record in enumerate(self.records):
            for value in record.inputs:
                if value.error is not None:
                    self._discard(value.error, index)
                    return value.error
        return None

    def _find_first_product(self) -> int:
        for index, record in enumerate(self.records):
            if any(node.op.startswith(_PRODUCT_OPS) for node in record.fragment.nodes):
                return index
        return 0

    def _discard(self, error: Exception, first: int, keeps_constants: bool = True) -> None:
        """A new tensor of constants stays, such as the zeros of an optimiser's state."""
        discarded, self.records = self.records[first:], self.records[:first]
        for record in discarded:
            is_constant = not record.inputs and not any(each.previous for each in record.outputs)
            if is_constant and keeps_constants:
                self.records.append(record)
                continue
            for value in record.outputs:
                _fail_value(value, error)


def _fail_value(value: Value, error: Exception) -> None:
    """Also undoes the write that made it, if there was one."""
    value.error, value.trace, value.compute_locally = error, None, None
    storage = value.owner() if value.owner else None
    if storage is None or storage.value is not value:
        return
    earlier = value.previous
    while earlier is not None and earlier.error is not None:
        earlier = earlier.previous
    storage.value = earlier or value
