"""Handles to what the server holds for a session."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np

from opwire._arrays import DTYPES, Array
from opwire._connection import Call, Decoder, Outgoing, SessionHandle
from opwire._errors import Error, invalid, lost
from opwire.v1 import opwire_pb2 as pb


class TensorClient(Protocol):
    """The method of `Client` that a Tensor calls."""

    def fetch(self, tensors: Iterable[Tensor], *, timeout: float | None = None) -> list[Array]: ...


class Owner(NamedTuple):
    client: TensorClient
    session: SessionHandle


class Names(NamedTuple):
    """What a graph calls its inputs and outputs. A single op has no names."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class Resident:
    """Something on the server. It is freed when this handle is collected, or its session ends."""

    _noun = "resident value"
    _freed = True  # Until the constructor has run, which Ctrl-C may prevent.

    def __init__(self, owner: Owner, resident_id: pb.ResidentId) -> None:
        self._owner = owner
        self._request = resident_id.request
        self._index = resident_id.index
        self._freed = False

    @property
    def client(self) -> TensorClient:
        return self._owner.client

    @property
    def alive(self) -> bool:
        """False once it is freed, or its session is known to have ended."""
        return not self._freed and self._owner.session.loss is None

    def free(self) -> None:
        """Releases it on the server. Calls already submitted still see it."""
        if not self._freed:
            self._freed = True
            self._owner.session.free(self._request, self._index)

    def mark_freed(self) -> None:
        """Records that the server has freed it."""
        self._freed = True

    def __del__(self) -> None:
        self.free()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {self._noun} stays on its server, and cannot be copied or pickled")

    def write_id(self, user: TensorClient, outgoing: Outgoing, target: pb.ResidentId) -> None:
        """Names it in a request, and ties that to its session: elsewhere the id is another's."""
        client, session = self._owner
        _check_usable(self._noun, client, user, freed=self._freed)
        if session.loss is not None:
            raise lost(self._noun, session.loss)
        if outgoing.session is not None and outgoing.session is not session:
            raise Error(
                grpc.StatusCode.NOT_FOUND,
                "some of these Tensors are being lost with a server that is shutting down, and the "
                "rest are on another; fetch the older ones now",
            )
        outgoing.session = session
        outgoing.uses.append(self)
        target.request = self._request
        target.index = self._index


class Tensor(Resident):
    """An immutable tensor on the server. It serves wherever an input array does."""

    _noun = "Tensor"

    def __init__(self, owner: Owner, result: pb.Result) -> None:
        super().__init__(owner, result.resident)
        self.shape: tuple[int, ...] = tuple(result.tensor.shape)
        self.dtype: np.dtype[Any] = DTYPES[result.tensor.dtype]

    def numpy(self, *, timeout: float | None = None) -> Array:
        """Fetches the elements into a new array."""
        return self.client.fetch([self], timeout=timeout)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Tensor is on the server, so reading it makes a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"opwire.Tensor(shape={self.shape}, dtype={self.dtype}, alive={self.alive})"


class DefinedGraph:
    """A graph that `Client.define` has sent. It follows the client to any other server."""

    def __init__(self, client: TensorClient, message: pb.Graph) -> None:
        self.client = client
        self.inputs, self.outputs = tuple(message.inputs), tuple(message.outputs)
        self.alive = True
        """False once it is freed."""
        self._message = pb.Graph()
        self._message.CopyFrom(message)
        self._copies: dict[SessionHandle, Resident | Future[Resident]] = {}

    def free(self) -> None:
        """Releases it on the servers. Calls already submitted still see it."""
        self.alive = False
        self._copies = {}

    def __reduce__(self) -> Any:
        raise TypeError("a DefinedGraph belongs to its Client, and cannot be copied or pickled")

    def check_usable(self, user: TensorClient) -> None:
        _check_usable("DefinedGraph", self.client, user, freed=not self.alive)

    def definition(self) -> Outgoing:
        """The request that makes a copy on a server. Its result is for `adopt`."""
        return _Definition(self.client, self._message)

    def adopt(self, copy: Resident) -> None:
        self._copies[copy._owner.session] = copy

    def write_target(self, session: SessionHandle, outgoing: Outgoing) -> None:
        """Names the session's copy. Until there is one, the graph travels with each call."""
        run, copy = outgoing.request.run, self._copies.get(session)
        if isinstance(copy, Future) and copy.done() and copy.exception() is None:
            copy = self._copies[session] = copy.result()
        if isinstance(copy, Resident):
            outgoing.uses.append(copy)
            run.defined.request, run.defined.index = copy._request, copy._index
            return
        run.graph.CopyFrom(self._message)
        if copy is None and self.alive:
            definition = self.definition()
            definition.session = session
            call: Call[Resident] = Call(definition, None)
            kept = {each: held for each, held in list(self._copies.items()) if each.loss is None}
            self._copies = kept | {session: call}
            session.start(call)


class _Definition(Outgoing):
    def __init__(self, client: TensorClient, graph: pb.Graph) -> None:
        super().__init__()
        self.keeps = True
        self.request.define.CopyFrom(graph)
        self._client = client

    def bind(self, session: SessionHandle) -> Decoder[Resident]:
        owner = Owner(self._client, session)
        return lambda reply, _: Resident(owner, reply.state)


class SavedPass(Resident):
    """What a forward pass kept for its backward half."""

    _noun = "saved forward pass"

    def __init__(
        self, owner: Owner, resident_id: pb.ResidentId, names: Names, grad_outputs: list[int]
    ) -> None:
        super().__init__(owner, resident_id)
        self.names = names
        self.grad_outputs = grad_outputs


def _check_usable(noun: str, client: TensorClient, user: TensorClient, *, freed: bool) -> None:
    if client is not user:
        raise invalid(f"this {noun} belongs to another Client, and only that can use it")
    if freed:
        raise Error(grpc.StatusCode.NOT_FOUND, f"this {noun} has been freed")
