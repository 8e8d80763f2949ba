"""Carries the messages of one Session RPC, on threads of its own or on a shared event loop.

grpcio's blocking API has the lower latency, but takes three threads for each stream, two of which
poll. A process therefore uses it for its first few streams, and `grpc.aio` for all others.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Protocol

import grpc

from opwire._connection.call import CallbackThread
from opwire._connection.channel import ChannelConfig
from opwire._connection.event_loop import SharedLoop, post

MAX_THREADED_STREAMS = 4
_METHOD = "/opwire.v1.Opwire/Session"

_stream_loop = SharedLoop("opwire-streams")
_threaded_streams: set[Stream] = set()
_stream_tasks: set[asyncio.Task[None]] = set()  # A loop refers to its tasks only weakly.


class StreamHandler(Protocol):
    """Its methods must not block. One thread may be in `take_message` while another reads."""

    def take_message(self) -> bytes | None:
        """The next message to write: empty if there is none yet, None to half-close the stream."""

    def on_message(self, message: bytes) -> None: ...

    def on_closed(self, failure: BaseException | None) -> None:
        """Called once. `failure` is from gRPC or from `on_message`, or None for the status OK.

        It must call `Stream.notify`, and `take_message` must return None from then on.
        """


class Stream(Protocol):
    """Thread-safe. It owns its channel, and refers to its handler until it has closed."""

    def start(self, config: ChannelConfig, handler: StreamHandler) -> None: ...

    def notify(self) -> None:
        """Has `take_message` called again. Safe in a finalizer, and under Ctrl-C."""

    def cancel(self) -> None:
        """Leads to `on_closed`. Only after `start`."""


def create_stream() -> Stream:
    # grpc.aio's polling thread does not survive fork(), and a child cannot restart it.
    if len(_threaded_streams) < MAX_THREADED_STREAMS or _stream_loop.ran_before_fork:
        return _ThreadedStream()
    return _EventLoopStream()


class _ThreadedStream:
    def __init__(self) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def start(self, config: ChannelConfig, handler: StreamHandler) -> None:
        channel = config.open_channel()
        open_call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
        self._call = open_call(self._generate_messages(handler), metadata=config.metadata)
        _threaded_streams.add(self)
        CallbackThread(
            target=self._read_messages, args=[channel, handler], name="opwire-read", daemon=True
        ).start()

    def notify(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def cancel(self) -> None:
        self._call.cancel()

    def _generate_messages(self, handler: StreamHandler) -> Iterator[bytes]:
        while (message := handler.take_message()) is not None:
            if message:
                yield message
            else:
                self._wakeups.get()

    def _read_messages(self, channel: grpc.Channel, handler: StreamHandler) -> None:
        try:
            for message in self._call:
                handler.on_message(message)
        except BaseException as failure:
            handler.on_closed(failure)
        else:
            handler.on_closed(None)
        finally:
            _threaded_streams.discard(self)
            channel.close()


class _EventLoopStream:
    def __init__(self) -> None:
        self._call: grpc.aio.StreamStreamCall[bytes, bytes] | None = None
        # The writer awaits `_wakeup`. It is replaced before each `take_message`.
        self._wakeup: asyncio.Future[None] | None = None
        self._posted_wakeup: asyncio.Future[None] | None = None

    def start(self, config: ChannelConfig, handler: StreamHandler) -> None:
        self._loop = _stream_loop.acquire()
        post(self._loop, self._open_call, config, handler)

    def notify(self) -> None:
        wakeup = self._wakeup
        if wakeup is not None and wakeup is not self._posted_wakeup:
            post(self._loop, _wake_writer, wakeup)
            self._posted_wakeup = wakeup  # Last, so that Ctrl-C cannot lose a wake-up.

    def cancel(self) -> None:
        post(self._loop, self._cancel_call)

    def _cancel_call(self) -> None:
        if self._call is not None:
            self._call.cancel()

    def _open_call(self, config: ChannelConfig, handler: StreamHandler) -> None:
        call: grpc.aio.StreamStreamCall[bytes, bytes]
        try:
            channel = config.open_async_channel()
            self._call = call = channel.stream_stream(_METHOD)(metadata=config.metadata)
        except Exception as failure:
            _stream_loop.release()
            handler.on_closed(failure)
        else:
            task = self._loop.create_task(self._read_messages(channel, call, handler))
            _stream_tasks.add(task)
            task.add_done_callback(_stream_tasks.discard)

    async def _read_messages(
        self,
        channel: grpc.aio.Channel,
        call: grpc.aio.StreamStreamCall[bytes, bytes],
        handler: StreamHandler,
    ) -> None:
        writer = asyncio.create_task(self._write_messages(call, handler))
        try:
            while isinstance(message := await call.read(), bytes):
                handler.on_message(message)
        except BaseException as failure:
            handler.on_closed(failure)
        else:
            handler.on_closed(None)
        finally:
            self._call = None
            call.cancel()
            await asyncio.wait([writer])
            await channel.close()
            _stream_loop.release()

    async def _write_messages(
        self, call: grpc.aio.StreamStreamCall[bytes, bytes], handler: StreamHandler
    ) -> None:
        # The reader reports why a write failed.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                self._wakeup = wakeup = self._loop.create_future()
                if (message := handler.take_message()) is None:
                    break
                if message:
                    self._wakeup = None
                    await call.write(message)
                else:
                    await wakeup
            await call.done_writing()


def _wake_writer(wakeup: asyncio.Future[None]) -> None:
    if not wakeup.done():
        wakeup.set_result(None)
