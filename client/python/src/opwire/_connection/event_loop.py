"""Event loops that all Clients of a process share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import threading
from collections.abc import Callable

from opwire._connection.call import CallbackThread

_log = logging.getLogger("opwire")


class SharedLoop:
    """An event loop whose thread runs from the first `acquire` to the last `release`.

    Thread-safe. A forked child starts a loop of its own.
    """

    def __init__(self, thread_name: str) -> None:
        self.ran_before_fork = False
        """Whether an ancestor of this process had started the loop."""
        self._thread_name = thread_name
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._user_count = 0
        self._has_started = False
        # Finalizing one would unregister descriptors from the parent's epoll instance.
        self._inherited_loops: list[asyncio.AbstractEventLoop | None] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def acquire(self) -> asyncio.AbstractEventLoop:
        """Returns the loop, which runs until the matching `release`. Not for a finalizer."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.SelectorEventLoop()
                self._has_started = True
                CallbackThread(
                    target=_run_loop, args=[loop], name=self._thread_name, daemon=True
                ).start()
                self._loop = loop
            self._user_count += 1
            return self._loop

    def release(self) -> None:
        """Only for the loop's thread."""
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._loop = None
                asyncio.get_running_loop().stop()

    def _reset_after_fork(self) -> None:
        self.ran_before_fork = self._has_started
        self._inherited_loops.append(self._loop)
        self._lock, self._loop, self._user_count = threading.Lock(), None, 0


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Runs `callback` on `loop`, unless that has closed. Safe in a finalizer."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Timer:
    """Fires once, at the earliest of the times scheduled. Only for the thread of `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due_time = math.inf
        """In `time.monotonic()` seconds. Any thread may read it."""
        self._loop = loop
        self._handle: asyncio.TimerHandle | None = None

    def schedule(self, due_time: float, callback: Callable[[], None]) -> None:
        if due_time < self.due_time:
            self.cancel()
            self.due_time = due_time
            self._handle = self._loop.call_at(due_time, self._fire, callback)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self.due_time, self._handle = math.inf, None

    def _fire(self, callback: Callable[[], None]) -> None:
        self.due_time, self._handle = math.inf, None
        callback()


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
            break
        except (KeyboardInterrupt, SystemExit):  # Other Clients still need the loop.
            _log.exception("a Future's callback failed")
    if tasks := asyncio.all_tasks(loop):
        loop.run_until_complete(asyncio.wait(tasks))
    loop.close()
