"""One request, from its submission to its result."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import grpc

from opwire._arrays import Array
from opwire._errors import Error, invalid
from opwire.v1 import opwire_pb2 as pb

T = TypeVar("T")
Decoder: TypeAlias = Callable[[pb.Reply, Mapping[int, Array]], T]
"""Makes a result from a successful Reply and, by number, the arrays that came in chunks."""


class CallbackThread(threading.Thread):
    """Completes Futures, and so runs their callbacks, which must not wait for a server."""


def in_callback() -> bool:
    return isinstance(threading.current_thread(), CallbackThread)


class SessionHandle(Protocol):
    """A session, as requests and resident values use it. Thread-safe."""

    id: str
    error: Error | None
    """Why it ended. Once this is set, every call fails."""
    loss: Error | None
    """Why its resident values are gone, which may be before its last calls have finished."""

    def wait_for_capacity(self, deadline: float) -> None:
        """Blocks, until `deadline` at most, while the session is at the server's request limit."""

    def start(self, call: Call[Any]) -> None:
        """Queues the request of `call`, without blocking."""

    def free(self, request: int, index: int) -> None:
        """Frees a resident value. Safe in a finalizer."""


class Payload(NamedTuple):
    position: int
    tensor: pb.Tensor
    data: bytes | memoryview


class Outgoing:
    """A request whose id, and whose tensors' bytes, the sender has yet to fill in."""

    def __init__(self) -> None:
        self.message = pb.SessionRequest()
        self.request: pb.Request = self.message.commands.add().request
        self.payloads: list[Payload] = []
        self.payload_bytes = 0
        # Handles that must not be collected, and so freed, before the request is queued.
        self.uses: list[object] = []
        self.timeout: float | None = None
        # The session whose resident values it uses. Without one, it can go anywhere, and again.
        self.session: SessionHandle | None = None
        self.keeps = False  # Whether it makes resident values.
        self.attempt = 1

    def bind(self, session: SessionHandle) -> Decoder[Any]:
        """Completes the request for the session that will send it."""
        return lambda reply, _: reply

    def copy_for_retry(self) -> Outgoing:
        """A copy that shares the tensors' bytes, without what a sender has filled in."""
        retry, payloads = copy.copy(self), self.payloads
        retry.message = copy.deepcopy(self.message)
        retry.request = request = retry.message.commands[0].request
        request.upload = False
        operands = [*request.run.inputs, *request.run.output_grads]
        tensors = request.put.tensors[:] or [operand.tensor for operand in operands]
        retry.payloads = [each._replace(tensor=tensors[each.position]) for each in payloads]
        for payload in retry.payloads:
            payload.tensor.ClearField("data")
        return retry

    def add_payload(self, position: int, tensor: pb.Tensor, data: bytes | memoryview) -> None:
        self.payloads.append(Payload(position, tensor, data))
        self.payload_bytes += len(data)

    def clear(self) -> None:
        """Lets go of the tensors. A thread that is sending them keeps its own references."""
        self.payloads = []
        self.uses = []


class Call(Future[T]):
    """A request's Future. It stays pending until it ends, so it can always be cancelled."""

    def __init__(self, outgoing: Outgoing, timeout: float | None) -> None:
        super().__init__()
        if timeout is not None and math.isnan(timeout):
            raise invalid("timeout is NaN; give seconds, or None for no deadline")
        self.outgoing: Outgoing | None = outgoing
        self.decode: Decoder[T] | None = None
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.id = 0  # Until it is sent.
        self.inline_bytes = 0
        self.session_id = ""
        self.timeout = timeout
        self.on_abandoned: Callable[[Call[T]], object] | None = None

    def cancel(self) -> bool:
        if self.cancelled():
            return True
        if not super().cancel():
            return False
        self._abandon()
        # Only this wakes concurrent.futures.wait(). It raises if another thread came first.
        with contextlib.suppress(RuntimeError):
            self.set_running_or_notify_cancel()
        return True

    def expire(self) -> None:
        self._abandon()
        self.fail(Error(grpc.StatusCode.DEADLINE_EXCEEDED, f"no result within {self.timeout} s"))

    def fail(self, error: Error) -> None:
        request_id = f"{self.session_id}-{self.id}" if self.id else ""
        with contextlib.suppress(InvalidStateError):
            # Each caller's traceback needs an exception of its own.
            self.set_exception(Error(error.code, error.message, request_id))

    def finish(self, reply: pb.Reply, arrays: Mapping[int, Array]) -> None:
        """Decodes even a result that nobody awaits: dropping its handles is what frees them."""
        decode, self.decode = self.decode, None
        if decode is not None:
            with contextlib.suppress(InvalidStateError):
                self.set_result(decode(reply, arrays))

    def _abandon(self) -> None:
        if (on_abandoned := self.on_abandoned) is not None:
            on_abandoned(self)
        self.outgoing = None
