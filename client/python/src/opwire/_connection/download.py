"""Collects the results that follow a Reply in chunks."""

from typing import Any

import numpy as np

from opwire._arrays import DTYPES, Array, byte_view
from opwire._connection.call import Call
from opwire.v1 import opwire_pb2 as pb


class Download:
    """The chunked results of one Reply, written straight into the arrays that the caller gets."""

    def __init__(self, call: Call[Any], reply: pb.Reply) -> None:
        self.call = call
        self.reply = reply
        self.arrays: dict[int, Array] = {}
        self._unfilled: dict[int, memoryview] = {}
        for number, result in enumerate(reply.outputs[:] + reply.grads[:]):
            if result.chunked:
                array = np.empty(result.tensor.shape[:], DTYPES[result.tensor.dtype])
                self.arrays[number] = array
                if array.size:
                    self._unfilled[number] = byte_view(array)

    @property
    def complete(self) -> bool:
        return not self._unfilled

    def add(self, number: int, data: bytes | memoryview) -> None:
        unfilled = self._unfilled.pop(number)
        unfilled[: len(data)] = data
        if len(data) < len(unfilled):
            self._unfilled[number] = unfilled[len(data) :]
