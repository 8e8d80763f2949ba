"""The writing half of a session."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeAlias

from opwire._connection.call import Call, Payload
from opwire._connection.wire import chunk_header
from opwire.v1 import opwire_pb2 as pb

_MESSAGE_BYTES = 1 << 20
# A chunk is copied twice on its way to the socket, and at this size stays in cache meanwhile.
_CHUNK_BYTES = 512 << 10
# From this attempt on, retries go one at a time: together they may be what ends each session, as
# when they exceed a proxy's limit on a stream's size.
_FIRST_SERIAL_ATTEMPT = 3

_Free: TypeAlias = tuple[int, int]
_Part: TypeAlias = bytes | memoryview


class Sender:
    """Turns queued commands into messages, within the limits of the server's Welcome.

    The stream's writer calls `take_message`, and owns the state. Other threads only enqueue and
    call `notify`. That takes no lock, so neither a finalizer nor Ctrl-C can corrupt the state.
    """

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._events: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._welcome = pb.Welcome()  # Allows nothing.
        self._backlog: deque[Call[Any] | _Free] = deque()
        self._uploads: deque[tuple[Call[Any], Iterator[tuple[bytes, memoryview]]]] = deque()
        self._unanswered: dict[int, Call[Any]] = {}
        self._last_id = 0
        self._last_serial_id = 0
        # Each total has one writing thread, so their difference needs no lock.
        self._inline_sent = 0
        self._inline_answered = 0
        self._parts: list[_Part] = []
        self._size = 0
        self._closing = False
        self._stopped = False

    def request(self, call: Call[Any]) -> None:
        self._enqueue(self._backlog.append, call)

    def free(self, request: int, index: int) -> None:
        if not self._stopped:
            self._enqueue(self._backlog.append, (request, index))

    def cancel(self, call: Call[Any]) -> None:
        self._enqueue(self._write_cancel, call)

    def proceed(self, request: int) -> None:
        self._enqueue(self._start_upload, request)

    def welcome(self, welcome: pb.Welcome) -> None:
        self._welcome = welcome
        self._notify()

    def answered(self, request: int) -> Call[Any]:
        """Returns the call that a Reply belongs to. Only for the reading thread."""
        call = self._unanswered.pop(request)
        self._inline_answered += call.inline_bytes
        if self._backlog or self._closing:
            self._notify()
        return call

    def close_when_done(self) -> None:
        self._closing = True
        self._notify()

    def stop(self) -> None:
        self._stopped = True
        self._notify()

    def take_message(self) -> bytes | None:
        """A serialized SessionRequest: empty if there is nothing to send yet, None at the end."""
        if self._stopped:
            return None
        closing, events = self._closing, self._events
        while not events.empty():
            handle, argument = events.get()
            handle(argument)
        self._write_backlog()
        self._write_chunks()
        if not self._parts:
            return None if closing and not self._backlog and not self._unanswered else b""
        # Concatenated SessionRequests parse as one, with all their commands.
        message = b"".join(self._parts)
        self._parts, self._size = [], 0
        return message

    def _enqueue(self, handle: Callable[[Any], None], argument: Any) -> None:
        self._events.put((handle, argument))
        self._notify()

    def _write(self, part: _Part) -> None:
        self._parts.append(part)
        self._size += len(part)

    def _write_backlog(self) -> None:
        """Frees wait their turn, because the requests before them may use what they free."""
        backlog = self._backlog
        while backlog and self._size < _MESSAGE_BYTES:
            item = backlog[0]
            if isinstance(item, tuple):
                message = pb.SessionRequest()
                free = message.commands.add().free
                free.request, free.index = item
                self._write(message.SerializeToString())
            elif self._can_write_request(item):
                self._write_request(item)
            else:
                return
            backlog.popleft()

    def _can_write_request(self, call: Call[Any]) -> bool:
        if len(self._unanswered) >= self._welcome.max_pending_requests:
            return False
        outgoing = call.outgoing
        is_serial = outgoing is not None and outgoing.attempt >= _FIRST_SERIAL_ATTEMPT
        return not is_serial or self._last_serial_id not in self._unanswered

    def _write_request(self, call: Call[Any]) -> None:
        outgoing = call.outgoing
        if outgoing is None:
            return
        payloads, request = outgoing.payloads, outgoing.request
        if call.outgoing is None:  # Abandoned just now, so the payloads may be gone.
            return
        self._last_id += 1
        request.id = call.id = self._last_id
        if outgoing.attempt >= _FIRST_SERIAL_ATTEMPT:
            self._last_serial_id = call.id
        if call.deadline != math.inf:
            request.timeout_seconds = max(call.deadline - time.monotonic(), 1e-9)
        allowance = self._welcome.inline_bytes - (self._inline_sent - self._inline_answered)
        if outgoing.payload_bytes <= min(allowance, _MESSAGE_BYTES):
            for payload in payloads:
                payload.tensor.data = bytes(payload.data)
            call.inline_bytes = outgoing.payload_bytes
            self._inline_sent += call.inline_bytes
        else:
            request.upload = True
        self._unanswered[call.id] = call
        self._write(outgoing.message.SerializeToString())

    def _write_cancel(self, call: Call[Any]) -> None:
        if call.id in self._unanswered:
            self._write(pb.SessionRequest(commands=[{"cancel": call.id}]).SerializeToString())

    def _start_upload(self, request: int) -> None:
        call = self._unanswered.get(request)
        if call is not None and (outgoing := call.outgoing) is not None:
            self._uploads.append((call, _chunks(request, outgoing.payloads)))

    def _write_chunks(self) -> None:
        limit = self._size + _CHUNK_BYTES  # A share of their own, or requests would starve them.
        while self._uploads and self._size < limit:
            call, chunks = self._uploads[0]
            chunk = None if call.outgoing is None else next(chunks, None)
            if chunk is None:
                self._uploads.popleft()
            else:
                self._write(chunk[0])
                self._write(chunk[1])


def _chunks(request: int, payloads: list[Payload]) -> Iterator[tuple[bytes, memoryview]]:
    for payload in payloads:
        data = memoryview(payload.data)
        for start in range(0, len(data), _CHUNK_BYTES):
            piece = data[start : start + _CHUNK_BYTES]
            yield chunk_header(request, payload.position, len(piece)), piece
