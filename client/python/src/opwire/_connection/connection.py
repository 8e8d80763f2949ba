"""A client's way to its servers."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from opwire._connection.call import Call, Outgoing, in_callback
from opwire._connection.channel import Settings
from opwire._connection.dispatcher import Dispatcher
from opwire._errors import Error
from opwire.v1 import opwire_pb2 as pb

_CALLS_WITHOUT_SESSION = 16
_POLL_SECONDS = 0.002
# Every server takes messages of this size, and ends a session that exceeds its own limit.
_SAFE_MESSAGE_BYTES = 8 << 20
# What may share a request's message: other commands, and its inline tensors.
_HEADROOM_BYTES = 4 << 20
_SAFE_REQUEST_BYTES = _SAFE_MESSAGE_BYTES - _HEADROOM_BYTES


class Connection:
    """Thread-safe. Its sessions end when it is closed or collected."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process = os.getpid()
        self.is_closing = self._closed = False
        self._dispatcher = Dispatcher(settings)
        closed = Error(grpc.StatusCode.CANCELLED, "the Client was closed")
        self._end = weakref.finalize(self, self._dispatcher.close, closed)
        self._end.atexit = False

    def call(self, outgoing: Outgoing) -> Any:
        """Sends a request and waits for it. Ctrl-C cancels it."""
        if in_callback():
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                "a Future's callback cannot wait for the server; use submit() there",
            )
        call: Call[Any] = Call(outgoing, outgoing.timeout)
        # Ctrl-C in Future.result() can leave its lock held, which would stop the reading thread.
        pending = threading.Lock()
        pending.acquire()
        call.add_done_callback(lambda _: pending.release())
        try:
            self._check_size(outgoing)
            self._start(call, outgoing, throttle=False)
            pending.acquire()
            return call.result()
        except BaseException:
            call.cancel()
            raise
        finally:
            del call  # Its exception's traceback holds this frame, and would form a cycle.

    async def call_async(self, outgoing: Outgoing) -> Any:
        """Sends a request and awaits it. Beyond the server's cap, it queues in its session."""
        call: Call[Any] = Call(outgoing, outgoing.timeout)
        try:
            if outgoing.request.ByteSize() > _SAFE_REQUEST_BYTES:
                await asyncio.to_thread(self._check_size, outgoing)
            self._start(call, outgoing, throttle=False)
            return await asyncio.wrap_future(call)
        except BaseException:
            call.cancel()
            raise
        finally:
            del call

    def submit(self, outgoing: Outgoing) -> Future[Any]:
        """Sends a request, first waiting while its session is at the server's cap."""
        call: Call[Any] = Call(outgoing, outgoing.timeout)
        try:
            self._check_size(outgoing)
            self._start(call, outgoing, throttle=True)
        except BaseException:
            call.cancel()
            raise
        return call

    def describe(self) -> pb.DescribeResponse:
        """Asks the first server that answers."""
        self.check_usable()
        errors = []
        for address in self._settings.addresses:
            try:
                endpoints = self._settings.endpoints(address)
            except Error as error:
                errors.append(error)
                continue
            for endpoint in endpoints:
                try:
                    return endpoint.describe()
                except Error as error:
                    errors.append(error)
        raise min(errors, key=lambda error: error.code == grpc.StatusCode.UNAVAILABLE)

    def on_draining(self, callback: Callable[[], object]) -> None:
        self._dispatcher.callbacks.append(callback)

    def close(self) -> None:
        dispatcher, forked = self._dispatcher, os.getpid() != self._process
        first, self.is_closing = not self.is_closing, True
        primary = dispatcher.primary_session
        try:
            if first and not forked and primary is not None and primary.error is None:
                dispatcher.run_callbacks()
        finally:
            self._closed = True
            self._end()
        if not forked:
            dispatcher.join()

    def check_usable(self) -> None:
        if self._closed:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "this Client is closed")
        if os.getpid() != self._process:
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                "a Client does not survive fork(); start workers with the 'spawn' method, and "
                "make a Client in each",
            )

    def _start(self, call: Call[Any], outgoing: Outgoing, *, throttle: bool) -> None:
        dispatcher = self._dispatcher
        while (session := dispatcher.choose(outgoing)) is None:
            backlog_full = (
                throttle and dispatcher.backlog >= _CALLS_WITHOUT_SESSION and not in_callback()
            )
            if not backlog_full or self._closed or time.monotonic() >= call.deadline:
                dispatcher.hold(call, outgoing)
                return
            time.sleep(_POLL_SECONDS)
        if throttle:
            session.wait_for_capacity(call.deadline)
        session.start(call)

    def _check_size(self, outgoing: Outgoing) -> None:
        """For a large request, it blocks while it asks a server for its limit."""
        if (size := outgoing.request.ByteSize()) <= _SAFE_REQUEST_BYTES:
            return
        limit = max(self.describe().limits.max_message_bytes, _SAFE_MESSAGE_BYTES) - _HEADROOM_BYTES
        if size > limit:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the request's graph and attributes take {size} bytes, but the server's "
                f"--max-message-size leaves room for {limit}",
            )
