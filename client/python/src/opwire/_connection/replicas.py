"""The servers that a client knows of, and its session with each."""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from opwire._connection.address import Address
from opwire._connection.channel import Endpoint, Settings
from opwire._connection.session import Session
from opwire._errors import Error, invalid

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
# While no server answers, the names may lead elsewhere by now.
_OUTAGE_RESOLVE_SECONDS = 1.0


@dataclass
class _Replica:
    endpoint: Endpoint
    session: Session | None = None
    error: Error | None = None
    refused_at: float = -math.inf
    retry_at: float = 0.0
    backoff: float = _FIRST_BACKOFF_SECONDS

    def back_off(self, error: Error, *, refused: bool) -> None:
        now = time.monotonic()
        self.session, self.error = None, error
        if refused:
            self.refused_at = now
            self.backoff = min(1.6 * self.backoff, _MAX_BACKOFF_SECONDS)
        else:
            self.backoff = _FIRST_BACKOFF_SECONDS
        self.retry_at = now + self.backoff * random.uniform(0.5, 1)


@dataclass
class _Name:
    address: Address
    endpoints: list[Endpoint]
    error: Error | None = None
    resolved_at: float = -math.inf
    resolving: bool = False


class Replicas:
    """Resolves names, and reconnects with backoff. For one thread, to which `post` hands work."""

    def __init__(
        self,
        settings: Settings,
        open_session: Callable[[Endpoint], Session],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._settings = settings
        self._open_session = open_session
        self._post = post
        self._names = [_Name(address, []) for address in settings.addresses if address.name]
        self._replicas: dict[Endpoint, _Replica] = {}
        self._has_served = False
        self.sessions: list[Session] = []
        """All that are open, with those of servers that are draining or no longer listed."""
        self.ready: tuple[Session, ...] = ()
        self._relist()

    def update_state(self) -> None:
        """Takes note of the sessions that have been welcomed, warned or ended."""
        self.sessions = [session for session in self.sessions if session.error is None]
        ready = []
        for replica in self._replicas.values():
            if (session := replica.session) is None:
                continue
            self._has_served |= bool(session.id)
            if session.error is not None or session.draining is not None:
                error = session.error or replica.endpoint.unavailable("it is shutting down")
                replica.back_off(error, refused=not session.id)
            elif session.id:
                replica.error = None
                ready.append(session)
        self.ready = tuple(ready)

    def connect(self) -> None:
        """Starts the look-ups and connections that are due."""
        now = time.monotonic()
        for name in self._names:
            if self._resolve_at(name) <= now:
                name.resolving = True
                threading.Thread(
                    target=self._resolve, args=[name], name="opwire-resolve", daemon=True
                ).start()
        for replica in self._replicas.values():
            if replica.session is None and replica.retry_at <= now:
                try:
                    replica.session = self._open_session(replica.endpoint)
                    self.sessions.append(replica.session)
                except Error as error:
                    replica.back_off(error, refused=True)
                except Exception as error:
                    replica.back_off(invalid(f"cannot open a channel: {error}"), refused=True)

    def next_due(self) -> float:
        """When `connect` will next have something to do."""
        retries = [each.retry_at for each in self._replicas.values() if each.session is None]
        return min([*retries, *map(self._resolve_at, self._names)], default=math.inf)

    def reset_backoff(self) -> None:
        """A new call is about to fail on the first refusal, so it must not sit out a backoff."""
        if not self.ready and not self._should_wait_for_reconnect():
            for replica in self._replicas.values():
                replica.retry_at = 0.0
            for name in self._names:
                name.resolved_at = -math.inf

    def get_all_failed_time(self) -> float:
        """Every replica has failed since this time, so calls that waited from before it fail."""
        if self._should_wait_for_reconnect() or any(name.resolving for name in self._names):
            return -math.inf
        refusals = [replica.refused_at for replica in self._replicas.values()]
        return min(refusals + [name.resolved_at for name in self._names])

    def failure(self) -> Error:
        """Why no session is ready."""
        errors = [name.error for name in self._names if name.error] + self._errors()
        for error in errors:
            if error.code != grpc.StatusCode.UNAVAILABLE:
                return error
        silent = (
            f"no opwire server answers at {', '.join(a.text for a in self._settings.addresses)}: "
            f"silent for {self._settings.connect_timeout} s"
        )
        causes = "; ".join(error.message for error in errors[:3])
        return Error(grpc.StatusCode.UNAVAILABLE, causes or silent)

    def _errors(self) -> list[Error]:
        return [replica.error for replica in self._replicas.values() if replica.error]

    def _should_wait_for_reconnect(self) -> bool:
        """A server that was there may be restarting. One that never was is likely a mistake."""
        codes = {error.code for error in self._errors()}
        return self._has_served and codes <= {grpc.StatusCode.UNAVAILABLE}

    def _resolve_at(self, name: _Name) -> float:
        if name.resolving:
            return math.inf
        interval = self._settings.resolve_interval
        return name.resolved_at + (
            interval if self.ready else min(interval, _OUTAGE_RESOLVE_SECONDS)
        )

    def _resolve(self, name: _Name) -> None:
        """On a thread of its own. A failed look-up leaves the earlier answer in force."""
        endpoints, error = name.endpoints, None
        try:
            endpoints = self._settings.endpoints(name.address)
        except Error as failure:
            error = failure

        def adopt() -> None:
            name.endpoints, name.error = endpoints, error
            name.resolving, name.resolved_at = False, time.monotonic()
            self._relist()

        self._post(adopt)

    def _relist(self) -> None:
        settings = self._settings
        listed = [settings.endpoints(each)[0] for each in settings.addresses if not each.name]
        listed += [endpoint for name in self._names for endpoint in name.endpoints]
        random.shuffle(listed)  # Or every client's first call would go to the same replica.
        earlier = self._replicas
        self._replicas = {each: earlier.get(each) or _Replica(each) for each in listed}
        for endpoint, replica in earlier.items():
            session = replica.session
            if endpoint not in self._replicas and session and not session.is_primary:
                session.close_when_done()
