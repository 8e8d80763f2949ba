"""A client, and the values that its server holds."""

from __future__ import annotations

import collections
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import grpc
import numpy as np

import opwire
from opwire.torch._lazy.cache import LruCache
from opwire.torch._lazy.program import Program, build_graph
from opwire.torch._lazy.values import Value, to_tensor

_MAX_GRAPHS = 32
_HANDOVER_SECONDS = 10.0


@dataclasses.dataclass
class Stats:
    """Counts since the process started."""

    requests: int = 0
    round_trips: int = 0
    """The reads that had to wait for a server."""
    bytes_sent: int = 0
    """Of tensors, as is `bytes_received`."""
    bytes_received: int = 0
    graph_cache_hits: int = 0
    graph_cache_misses: int = 0
    """The graphs that had to be sent."""
    fallback_ops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How often each op has run on this process's CPU."""


stats = Stats()


def make_lost_error() -> opwire.Error:
    return opwire.Error(
        grpc.StatusCode.NOT_FOUND,
        "the resident state of this model was lost: its newest weights, buffers, gradients or "
        "optimiser state were only on a server whose session ended without warning. To go on, "
        "call load_state_dict() on the model and the optimiser, and zero_grad()",
    )


def is_session_loss(error: BaseException) -> bool:
    codes = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND)
    return isinstance(error, opwire.Error) and error.code in codes


class Server:
    """Guarded by the recorder's lock. `options` are those of `Client.run`."""

    def __init__(self, client: opwire.Client, **options: Any) -> None:
        self.client = client
        self.residents: weakref.WeakSet[Value] = weakref.WeakSet()
        self.close_callbacks: list[Callable[[], None]] = []
        """Called before the client closes, once every value is in this process."""
        self._options = options
        self._graphs: LruCache[opwire.DefinedGraph] = LruCache(_MAX_GRAPHS)
        self._old_session_marker: opwire.Tensor | None = None

    def submit(
        self,
        program: Program,
        parameters: Sequence[Any],
        inputs: Sequence[Any],
        send: Iterable[int],
        donate: Iterable[int],
    ) -> Future[opwire.Result]:
        def define_graph() -> opwire.DefinedGraph:
            stats.graph_cache_hits -= 1
            stats.graph_cache_misses += 1
            # It travels with its first call, which saves waiting for a definition.
            return opwire.DefinedGraph(self.client, build_graph(program.structure).message)

        stats.requests += 1
        stats.graph_cache_hits += 1
        graph = program.definitions.get(self.client)
        if graph is None:
            graph = self._graphs.get_or_build(program.structure, define_graph)
            program.definitions = {self.client: graph}
        return self.client.submit(
            graph,
            inputs,
            keep=True,
            send=send,
            donate=donate,
            parameters=parameters,
            **self._options,
        )

    def fetch(self, values: Sequence[Value]) -> None:
        """Gives each value its `host`."""
        tensors = [value.tensor for value in values if value.tensor and value.tensor.alive]
        if len(tensors) < len(values):
            raise make_lost_error()
        stats.requests += 1
        for value, array in zip(values, self.client.fetch(tensors), strict=True):
            stats.bytes_received += array.nbytes
            host = to_tensor(array)
            value.host = host.movedim(-1, 1).contiguous() if value.is_channel_last else host

    def evacuate(self) -> None:
        """Fetches what only the server has. It goes to the next server when it is next used."""
        values = [value for value in self.residents if value.host is None and value.is_resident()]
        if values:
            self.fetch(values)
        for value in self.residents:
            value.tensor = None
        self.residents.clear()
        if self.client.is_closed:
            for callback in self.close_callbacks:
                callback()
        else:
            self._old_session_marker = self.client.put(np.empty(0, np.uint8))

    def wait_for_handover(self) -> None:
        """Results made between an evacuation and the client's move would be stranded."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while (marker := self._old_session_marker) and marker.alive and time.monotonic() < deadline:
            time.sleep(0.002)
        self._old_session_marker = None
