"""Collects each thread's ops in a trace, and decides when and how a trace is sent."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import grpc
import torch

import opwire
from opwire._client import DEFAULT_ADDRESS
from opwire.torch._lazy.interrupts import defer_interrupts
from opwire.torch._lazy.program import ProgramCache
from opwire.torch._lazy.request import Request, release_host, restore_value
from opwire.torch._lazy.server import Server, is_session_loss, stats
from opwire.torch._lazy.trace import ThreadState, Trace, TraceContents
from opwire.torch._lazy.values import SMALL_BYTES, Value

# A loss is often read after its step was sent, so a few scalars come back unasked.
_MAX_EAGER_SCALARS = 4


def get_default_address() -> str:
    return os.environ.get("OPWIRE_ADDRESS") or DEFAULT_ADDRESS


class Recorder:
    """Thread-safe. One request runs at a time, while the next trace is being recorded.

    The error of a failed op is raised once in the thread that recorded it, and whenever its result
    or a later one of that trace is read.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.default_server: Server | None = None
        self.is_used = False
        self.read_count = 0
        self._last_server: Server | None = None
        self.failure_count = 0
        self._threads = threading.local()
        self._open_traces: dict[ThreadState, Trace] = {}
        self._running: tuple[Trace, Request] | None = None
        self._programs = ProgramCache()
        self._is_forked = False
        self._evacuating: Server | None = None
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def make_server(self, client: opwire.Client, **options: Any) -> Server:
        server = self._last_server = Server(client, **options)
        reference = weakref.ref(server)
        client.on_draining(lambda: self._evacuate(reference()))
        self.is_used = True
        return server

    def _get_thread(self) -> ThreadState:
        try:
            thread: ThreadState = self._threads.state
        except AttributeError:
            thread = self._threads.state = ThreadState()
        return thread

    def get_trace(self) -> Trace:
        """This thread's open trace. The caller holds the lock."""
        thread = self._get_thread()
        trace = self._open_traces.get(thread)
        if trace is None:
            trace = self._open_traces[thread] = Trace(thread)
            self.is_used = True
        return trace

    def import_values(self, trace: Trace, values: Sequence[Value]) -> None:
        """Sends the traces of other threads that are to compute any of `values`."""
        for value in values:
            other = value.trace
            if other is not None and other is not trace and other.is_open:
                self._send(other)

    def flush(self) -> None:
        """Sends this thread's trace, without waiting for its results."""
        with self.lock:
            if trace := self._open_traces.get(self._get_thread()):
                self._send(trace)
            self._raise_deferred_error()

    def synchronize(self) -> None:
        with self.lock:
            for trace in list(self._open_traces.values()):
                self._send(trace)
            self._wait()
            self._raise_deferred_error()

    def read(self, values: Sequence[Value]) -> list[torch.Tensor]:
        """The elements of live values, which the caller must not change."""
        with self.lock:
            self.read_count += 1
            for value in values:
                if value.host is None and value.compute_locally is not None:
                    evaluate_locally(value)
            hosts = {value: value.host for value in values if value.host is not None}
            while missing := [value for value in values if value not in hosts]:
                self._fetch(missing)
                hosts |= {value: value.host for value in missing if value.host is not None}
                for value in missing:
                    release_host(value)
            return [hosts[value] for value in values]

    def _fetch(self, values: Sequence[Value]) -> None:
        stats.round_trips += 1
        for trace in {value.trace for value in values}:
            if trace is not None and trace.is_open:
                self._send(trace, [value for value in values if value.trace is trace])
        self._wait()
        self._raise_deferred_error()
        for value in values:
            if value.error is not None:
                raise _copy_error(value.error)
        for is_retry in (False, True):
            for value in values:
                restore_value(value)
            missing = [value for value in values if value.host is None]
            try:
                for server in {value.server for value in missing}:
                    server.fetch([value for value in missing if value.server is server])
                return
            except opwire.Error as error:
                if is_retry or not is_session_loss(error):
                    raise

    def _raise_deferred_error(self) -> None:
        thread = self._get_thread()
        if (error := thread.error) is not None:
            thread.error = None
            raise _copy_error(error)

    def _wait(self) -> None:
        """A signal handler may call it again meanwhile."""
        while self._running is not None:
            if self._is_forked:
                raise opwire.Error(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    "the opwire device does not survive fork(); keep DataLoader workers on the "
                    "CPU, or start them with the 'spawn' method",
                )
            running, error = self._running, None
            trace, request = running
            try:
                request.wait()
            except opwire.Error as failure:
                error = failure
            with defer_interrupts():
                if self._running is not running:
                    continue
                self._running = None
                if error is None:
                    trace.clear()
                else:
                    self._fail(trace, *request.explain_error(error, trace.records))
                    self._submit(trace, ())

    def _fail(self, trace: Trace, error: Exception, index: int | None) -> None:
        self.failure_count += 1
        trace.fail(error.with_traceback(None), index)
        for other in self._open_traces.values():
            other.fail_dependents()

    def _send(self, trace: Trace, requested: Sequence[Value] = ()) -> None:
        while trace.is_open:
            self._wait()
            with defer_interrupts():
                if trace.is_open and self._running is None:
                    self._submit(trace, requested)

    def _submit(self, trace: Trace, requested: Sequence[Value]) -> None:
        """No request is running, and interrupts are deferred."""
        request = None
        while request is None:
            contents = trace.list_contents()
            if any(value.error is not None for value in contents.inputs):
                error = trace.fail_dependents()
                trace.thread.error = trace.thread.error or error
                continue
            if not contents.outputs:
                break
            try:
                request = self._make_request(trace, contents, requested)
            except Exception as failure:
                self._fail(trace, failure, None)
        trace.is_open = False
        others = self._open_traces.items()
        # A thread that has ended leaves its trace, which may be empty.
        self._open_traces = {
            thread: each
            for thread, each in others
            if each.is_open and (each.records or thread is self._get_thread())
        }
        if request is None:
            trace.clear()
            return
        request.submit()
        trace.outputs, self._running = contents.outputs, (trace, request)

    def _make_request(
        self, trace: Trace, contents: TraceContents, requested: Sequence[Value]
    ) -> Request:
        inputs, results = contents.inputs, contents.outputs
        sent = [value for value in requested if value.trace is trace]
        sent = sent or [value for value in results if _is_likely_read(value)][-_MAX_EAGER_SCALARS:]
        only_sent = {value for value in sent if value.layout.nbytes <= SMALL_BYTES}
        kept = [value for value in results if value not in only_sent]
        # An upload that outlives this trace stays on the server, as an output.
        uploads = [
            value
            for value in inputs
            if value.host is not None and value.is_live() and not value.is_resident()
        ]
        outputs = [*uploads, *kept, *sent]
        bound = self._programs.get_or_build(trace.records, contents, uploads, kept, sent)
        server = self._choose_server(inputs)
        inputs = [inputs[index] for index in bound.program.input_indices]
        request = Request(server, bound, inputs, outputs, len(outputs) - len(sent))
        others = (each for each in self._open_traces.values() if each is not trace)
        shared = {value for each in others for record in each.records for value in record.inputs}
        request.donated = [
            index
            for index, value in enumerate(inputs)
            if value.host is None and not (value.origin or value in shared or value.is_live())
        ]
        request.prepare()
        return request

    def _choose_server(self, inputs: Sequence[Value]) -> Server:
        candidates: list[Server | None] = [value.server for value in inputs if value.server]
        for server in filter(None, (*candidates, self.default_server, self._last_server)):
            if not server.client.is_closed or server is self._evacuating:
                return server
        self.default_server = self.make_server(opwire.Client(get_default_address()))
        return self.default_server

    def _evacuate(self, server: Server | None) -> None:
        if server is None:
            return
        with self.lock:
            self._evacuating = server
            try:
                # A trace that stays open goes to the next server, unless there will be none.
                for trace in list(self._open_traces.values()) if server.client.is_closed else ():
                    self._send(trace)
                self._wait()
                server.evacuate()
            finally:
                self._evacuating = None

    def _reset_after_fork(self) -> None:
        self.lock = threading.RLock()
        self._is_forked = True


def _is_likely_read(value: Value) -> bool:
    return not value.layout.shape and value.layout.dtype.is_floating_point and not value.previous


def _copy_error(error: Exception) -> Exception:
    """Each traceback needs an exception of its own."""
    if isinstance(error, opwire.Error):
        return opwire.Error(error.code, error.message, error.request_id)
    return error


def evaluate_locally(value: Value) -> torch.Tensor:
    """For a value that has `host` or `compute_locally`."""
    if value.host is None:
        assert value.compute_locally is not None
        value.host = value.compute_locally()
        value.compute_locally, value.local_depth = None, 0
    return value.host


recorder = Recorder()
