"""One Session stream: its calls, their deadlines, and its end."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import grpc

from opwire._connection.call import Call, in_callback
from opwire._connection.channel import Endpoint
from opwire._connection.download import Download
from opwire._connection.event_loop import Timer, post
from opwire._connection.sender import Sender
from opwire._connection.stream import create_stream
from opwire._connection.wire import Chunk, read_events
from opwire._errors import Error, from_status
from opwire.v1 import opwire_pb2 as pb

_CAPACITY_POLL_SECONDS = 0.02
# Each expiry scans all calls, so close deadlines are batched. A local deadline can be this late.
_MIN_EXPIRY_INTERVAL_SECONDS = 0.02


class Observer(Protocol):
    """Hears from a session on any thread, and must not block."""

    def on_change(self) -> None:
        """It has been welcomed, or has ended."""

    def on_draining(self, session: Session) -> None: ...

    def on_unavailable(self, call: Call[Any], error: Error, *, is_attempt: bool) -> Error | None:
        """Gives the error to fail the call with, or else takes the call over.

        `is_attempt` says whether the failure counts towards the call's limit on attempts.
        """


class Session:
    """Pipelines requests on one stream. Thread-safe. Once `error` is set, every call fails.

    The stream's reader completes the Futures. Deadlines are timers on `loop`, so that they hold
    when the server is silent. Construct it on the thread of `loop`.
    """

    def __init__(
        self, endpoint: Endpoint, observer: Observer, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.id = ""  # Until it is welcomed, before which it takes no calls.
        self.error: Error | None = None
        self.loss: Error | None = None
        self.draining: pb.Draining | None = None
        self.is_primary = False
        self._observer = observer
        self._endpoint = endpoint
        self._loop = loop
        self._timer = Timer(loop)
        self._stream = create_stream()
        self._sender = Sender(self._stream.notify)
        self._calls: set[Call[Any]] = set()
        self._max_calls = 0
        self._has_replies = False
        self._downloads: dict[int, Download] = {}
        self._welcome_deadline = time.monotonic() + endpoint.settings.connect_timeout
        # Unlike an Event, it has no lock that Ctrl-C could leave held.
        self._capacity_signals: SimpleQueue[None] = SimpleQueue()
        self._stream.start(endpoint.load_channel_config(), self)
        self._schedule_expiry(self._welcome_deadline)

    def load(self) -> int:
        return len(self._calls)

    def abandon_residents(self) -> None:
        """Lets its resident values go, and ends it once its calls have finished."""
        self.loss = self.loss or Error(grpc.StatusCode.UNAVAILABLE, "its server was shutting down")
        self.close_when_done()

    def free(self, request: int, index: int) -> None:
        """Safe in a finalizer."""
        self._sender.free(request, index)

    def close_when_done(self) -> None:
        """Ends the session once its calls have finished. Safe in a finalizer."""
        self._sender.close_when_done()

    def end(self, error: Error) -> None:
        """Ends the session now, and fails its calls with `error`."""
        if self.error is None:
            self.error = self.loss = error
            self._observer.on_change()
        self._sender.stop()
        self._stream.cancel()
        post(self._loop, self._timer.cancel)
        # Those that were sent are retried first, in their order.
        for call in sorted(self._calls.copy(), key=lambda call: call.id or math.inf):
            self._fail(call, self.error)

    def wait_for_capacity(self, deadline: float) -> None:
        if len(self._calls) < self._max_calls or in_callback():
            return  # A Future's callback would be waiting for its own thread.
        while (
            len(self._calls) >= self._max_calls
            and self.error is None
            and time.monotonic() < deadline
        ):
            with contextlib.suppress(Empty):
                self._capacity_signals.get(timeout=_CAPACITY_POLL_SECONDS)
        self._signal_capacity()  # For the next waiting thread.

    def start(self, call: Call[Any]) -> None:
        if (outgoing := call.outgoing) is None:
            return
        call.decode = outgoing.bind(self)
        call.session_id, call.on_abandoned = self.id, self._abandon
        # Adding before looking at `error` means that `end` cannot miss the call.
        self._calls.add(call)
        if self.error is not None:
            self._fail(call, self.error)
            return
        if call.deadline != math.inf:
            if call.deadline <= time.monotonic():
                call.expire()
                return
            if call.deadline < self._timer.due_time:
                post(self._loop, self._schedule_expiry, call.deadline)
        self._sender.request(call)

    def take_message(self) -> bytes | None:
        return self._sender.take_message()

    def on_message(self, message: bytes) -> None:
        for event in read_events(message):
            if isinstance(event, Chunk):
                self._on_chunk(*event)
                continue
            kind = event.WhichOneof("kind")
            if kind == "reply":
                self._on_reply(event.reply)
            elif kind == "chunk":
                self._on_chunk(event.chunk.request, event.chunk.index, event.chunk.data)
            elif kind == "proceed":
                self._sender.proceed(event.proceed)
            elif kind == "welcome":
                self._welcome_deadline = math.inf
                self._max_calls = event.welcome.max_pending_requests
                self._sender.welcome(event.welcome)
                self.id = event.welcome.session_id
                self._observer.on_change()
            elif kind == "draining":
                self.draining = event.draining
                self._observer.on_draining(self)

    def on_closed(self, failure: BaseException | None) -> None:
        if failure is None:
            error = self._endpoint.unavailable("it ended the session")
        elif isinstance(failure, grpc.RpcError):
            error = self._endpoint.explain(failure)
        else:
            error = Error(grpc.StatusCode.INTERNAL, f"the session's stream failed: {failure!r}")
        self._downloads.clear()
        self.end(error)

    def _signal_capacity(self) -> None:
        if self._capacity_signals.empty():
            self._capacity_signals.put(None)

    def _retire(self, call: Call[Any]) -> None:
        outgoing, call.outgoing = call.outgoing, None
        if outgoing is not None:
            outgoing.clear()
        self._calls.discard(call)
        self._signal_capacity()

    def _abandon(self, call: Call[Any]) -> None:
        self._retire(call)
        self._sender.cancel(call)

    def _fail(self, call: Call[Any], error: Error) -> None:
        try:
            self._calls.remove(call)  # Only one of the threads that fail it gets past this.
        except KeyError:
            return
        final: Error | None = error
        if error.code == grpc.StatusCode.UNAVAILABLE:
            # A call that was only queued behind others that made progress has not been tried.
            is_attempt = call.id != 0 or not self._has_replies
            final = self._observer.on_unavailable(call, error, is_attempt=is_attempt)
        self._retire(call)
        if final is not None:
            call.fail(final)

    def _on_reply(self, reply: pb.Reply) -> None:
        call = self._sender.answered(reply.request)
        self._has_replies = True
        if reply.code:
            self._fail(call, from_status(reply.code, reply.message))
            return
        download = Download(call, reply)
        if download.complete:
            self._finish(download)
        else:
            self._downloads[reply.request] = download

    def _on_chunk(self, request: int, number: int, data: bytes | memoryview) -> None:
        download = self._downloads[request]
        download.add(number, data)
        if download.complete:
            self._finish(self._downloads.pop(request))

    def _finish(self, download: Download) -> None:
        try:
            self._retire(download.call)
            download.call.finish(download.reply, download.arrays)
        except Exception:
            self._calls.add(download.call)  # So that the end of the session fails it.
            raise

    def _schedule_expiry(self, due_time: float) -> None:
        if self.error is None:
            self._timer.schedule(due_time, self._expire_overdue)

    def _expire_overdue(self) -> None:
        now, calls = time.monotonic(), list(self._calls)
        if self._welcome_deadline <= now:
            timeout = self._endpoint.settings.connect_timeout
            self.end(self._endpoint.unavailable(f"silent for {timeout} s"))
        deadlines = [call.deadline for call in calls if call.deadline > now]
        earliest = min([self._welcome_deadline, *deadlines])
        self._schedule_expiry(max(earliest, now + _MIN_EXPIRY_INTERVAL_SECONDS))
        for call in calls:
            if call.deadline <= now:
                call.expire()
