"""Finds a session for each call, and another when that one fails."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from opwire._connection.call import Call, Outgoing, SessionHandle, in_callback
from opwire._connection.channel import Endpoint, Settings
from opwire._connection.event_loop import SharedLoop, Timer, post
from opwire._connection.replicas import Replicas
from opwire._connection.session import Session
from opwire._errors import Error, lost

_MAX_ATTEMPTS = 4
_TICK_SECONDS = 0.02
_log = logging.getLogger("opwire")
_dispatch_loop = SharedLoop("opwire-dispatch")


@dataclass
class _Waiter:
    call: Call[Any]
    outgoing: Outgoing
    since: float


class Dispatcher:
    """Thread-safe. The dispatch loop owns the state, and connects only while there are calls.

    Other threads read what it publishes, and enqueue. They take no lock, so neither a finalizer nor
    Ctrl-C can leave anything half done. It uses the loop until `close`.
    """

    def __init__(self, settings: Settings) -> None:
        self.callbacks: list[Callable[[], object]] = []
        self.primary_session: Session | None = None
        """The session that takes new resident values."""
        self._connect_timeout = settings.connect_timeout
        self._events: SimpleQueue[Callable[[], None] | _Waiter] = SimpleQueue()
        self._replicas = Replicas(settings, self._open_session, self._post)
        self._waiters: list[_Waiter] = []
        self._round_robin_indices = itertools.count()
        self._next_connect_time = math.inf
        self._closed: Error | None = None
        self._stopped = False
        # Held until it has stopped. Ctrl-C could leave an Event's lock held, and block the loop.
        self._running = threading.Lock()
        self._running.acquire()
        self._loop = _dispatch_loop.acquire()
        self._timer = Timer(self._loop)

    @property
    def backlog(self) -> int:
        return len(self._waiters) + self._events.qsize()

    def choose(self, outgoing: Outgoing) -> SessionHandle | None:
        """None if the call must wait for a session."""
        due_time = self._next_connect_time
        if due_time != math.inf and (now := time.monotonic()) >= due_time:
            self._next_connect_time = now + _TICK_SECONDS
            self._post(self._replicas.connect)
        if outgoing.session is not None:
            return outgoing.session
        if not outgoing.keeps:
            ready = self._replicas.ready
            if len(ready) > 1:
                index = next(self._round_robin_indices) % len(ready)
                ready = tuple(sorted(ready[index:] + ready[:index], key=Session.load))
            for session in ready:
                if session.error is None and session.draining is None:
                    return session
        # Even if it is draining, until its callbacks have returned.
        primary = self.primary_session
        return primary if primary is not None and primary.error is None else None

    def hold(self, call: Call[Any], outgoing: Outgoing) -> None:
        """Keeps a call until a session is ready for it."""
        # Or a cancelled call would count towards the backlog until the next reconnection.
        call.on_abandoned = lambda _: self.on_change()
        self._post(_Waiter(call, outgoing, time.monotonic()))
        if self._closed is not None:
            call.fail(self._closed)

    def close(self, error: Error) -> None:
        """Fails every unfinished call with `error`. Safe in a finalizer."""
        self._closed = error
        self.on_change()

    def join(self) -> None:
        """Waits until `close` has taken effect."""
        if not in_callback():
            with self._running:
                pass

    def run_callbacks(self) -> None:
        for callback in list(self.callbacks):
            try:
                callback()
            except Exception:
                _log.exception("an on_draining callback failed")

    def on_change(self) -> None:
        self._post(self._replicas.update_state)

    def on_draining(self, session: Session) -> None:
        self._post(lambda: self._handle_draining(session))

    def on_unavailable(self, call: Call[Any], error: Error, *, is_attempt: bool) -> Error | None:
        outgoing = call.outgoing
        if outgoing is None:
            return error
        if outgoing.session is not None:
            return lost("resident value", error) if outgoing.session.error else error
        if is_attempt and outgoing.attempt >= _MAX_ATTEMPTS:
            return Error(error.code, f"{error.message} (tried {outgoing.attempt} times)")
        retry = outgoing.copy_for_retry()
        retry.attempt += is_attempt
        self.hold(call, retry)
        return None

    def _open_session(self, endpoint: Endpoint) -> Session:
        return Session(endpoint, self, self._loop)

    def _post(self, event: Callable[[], None] | _Waiter) -> None:
        if not self._stopped:
            self._events.put(event)
            post(self._loop, self._process_events)

    def _process_events(self) -> None:
        if not self._events.empty() or self._closed is not None:
            self._update()

    def _update(self) -> None:
        if self._stopped:
            return
        # Read first, so that the events include every call that was held before the close.
        closed, replicas = self._closed, self._replicas
        for _ in range(self._events.qsize()):
            if isinstance(event := self._events.get(), _Waiter):
                self._waiters.append(event)
                replicas.reset_backoff()
            else:
                event()
        if closed is not None:
            self._stop(closed)
            return
        replicas.update_state()
        self._dispatch_waiters()
        if self._waiters:
            replicas.connect()
            self._dispatch_waiters()  # A bad token file or certificate fails at once.
        self._next_connect_time = replicas.next_due()
        self._timer.cancel()
        if self._waiters:
            expiry_time = min(
                min(waiter.call.deadline, waiter.since + self._connect_timeout)
                for waiter in self._waiters
            )
            due_time = min(expiry_time, self._next_connect_time)
            self._timer.schedule(max(due_time, time.monotonic() + _TICK_SECONDS), self._update)

    def _stop(self, error: Error) -> None:
        self._stopped = True
        self._timer.cancel()
        try:
            for session in self._replicas.sessions:
                session.end(error)
            while self._waiters:
                self._waiters.pop().call.fail(error)
        finally:
            _dispatch_loop.release()
            self._running.release()

    def _dispatch_waiters(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if not self._dispatch_waiter(waiter)]

    def _dispatch_waiter(self, waiter: _Waiter) -> bool:
        """Sends or fails a call. Returns False if it must keep waiting."""
        call, outgoing, now = waiter.call, waiter.outgoing, time.monotonic()
        if call.done():
            return True
        replicas, primary = self._replicas, self.primary_session
        if outgoing.keeps and replicas.ready and (primary is None or primary.error):
            self.primary_session = random.choice(replicas.ready)
            self.primary_session.is_primary = True
        if (session := self.choose(outgoing)) is not None:
            _send_for(call, outgoing, session)
        elif now >= call.deadline:
            call.expire()
        elif (
            now >= waiter.since + self._connect_timeout
            or waiter.since < replicas.get_all_failed_time()
        ):
            call.fail(replicas.failure())
        else:
            return False
        return True

    def _handle_draining(self, session: Session) -> None:
        if session is not self.primary_session:
            session.close_when_done()
        elif self.callbacks:
            threading.Thread(
                target=self._migrate_session, args=[session], name="opwire-drain", daemon=True
            ).start()
        else:
            self.primary_session = (
                None  # Its tensors serve for as long as the server keeps it open.
            )

    def _migrate_session(self, session: Session) -> None:
        self.run_callbacks()

        def release_session() -> None:
            if self.primary_session is session:
                self.primary_session = None
            session.abandon_residents()

        self._post(release_session)


def _send_for(call: Call[Any], outgoing: Outgoing, session: SessionHandle) -> None:
    """Uses a Call of its own, since an earlier session's threads may still be touching `call`."""
    attempt: Call[Any] = Call(outgoing, call.timeout)
    attempt.deadline = call.deadline

    def report(ended: Future[Any]) -> None:
        call.on_abandoned = None  # A cycle would delay freeing the results.
        if not ended.cancelled():
            with contextlib.suppress(InvalidStateError):
                error = ended.exception()
                call.set_exception(error) if error else call.set_result(ended.result())

    call.outgoing = call.decode = None
    call.on_abandoned = lambda _: attempt.cancel()
    attempt.add_done_callback(report)
    session.start(attempt)
    if call.cancelled():
        attempt.cancel()
