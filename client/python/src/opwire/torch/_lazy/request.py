"""One run of a program on a server, from its submission to its effect on the values."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import opwire
from opwire.torch._lazy.interrupts import defer_interrupts
from opwire.torch._lazy.nodes import Record
from opwire.torch._lazy.program import BoundProgram
from opwire.torch._lazy.server import Server, is_session_loss, make_lost_error, stats
from opwire.torch._lazy.values import SMALL_BYTES, Value, to_array, to_tensor


def restore_value(value: Value) -> None:
    """Computes a value again if its server has lost it, or else raises."""
    if value.host is not None or value.is_resident():
        return
    if value.origin is None:
        raise make_lost_error()
    value.origin.submit()
    value.origin.wait()


class Request:
    """Guarded by the recorder's lock. The outputs from `first_sent` on come back in the reply."""

    def __init__(
        self,
        server: Server,
        program: BoundProgram,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        first_sent: int,
    ) -> None:
        self.server = server
        self.inputs = inputs
        self.donated: Sequence[int] = ()
        self._program, self._parameters = program
        self._outputs = [weakref.ref(value) for value in outputs]
        self._first_sent = first_sent
        self._future: Future[opwire.Result] | None = None
        self._ended: list[Future[opwire.Result]] = []
        # Unlike a Future, it has no lock that Ctrl-C could leave held.
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._attempt_count = 0

    def prepare(self) -> None:
        """Waits for whatever `submit` needs."""
        self.server.wait_for_handover()
        for value in self.inputs:
            if value.host is None:
                restore_value(value)
                if value.host is None and value.server.client is not self.server.client:
                    value.server.fetch([value])

    def submit(self) -> None:
        client = self.server.client
        operands: list[Any] = []
        for value in self.inputs:
            tensor = value.tensor
            if value.host is None or (tensor and tensor.alive and tensor.client is client):
                operands.append(tensor)
            else:
                host = value.host.movedim(1, -1) if value.is_channel_last else value.host
                operands.append(to_array(host))
                stats.bytes_sent += operands[-1].nbytes
        donated = [index for index in self.donated if operands[index] is self.inputs[index].tensor]
        sent = range(self._first_sent, len(self._outputs))
        try:
            future = self.server.submit(self._program, self._parameters, operands, sent, donated)
        except opwire.Error as error:
            future = Future()
            future.set_exception(error)
        ended: list[Future[opwire.Result]] = []
        signals = self._signals
        self._future, self._ended = future, ended
        self._attempt_count += 1

        def signal_end(done: Future[opwire.Result]) -> None:
            ended.append(done)
            signals.put(None)

        future.add_done_callback(signal_end)

    def wait(self) -> None:
        """Gives the outputs their results, or raises. It may be interrupted, and called again."""
        while self._future is not None:
            if not self._ended:
                self._signals.get()
                continue
            with defer_interrupts():
                # A signal handler may have waited within this wait, and taken its signal.
                self._signals.put(None)
                if self._ended:
                    self._handle_end(self._ended[0])

    def _handle_end(self, future: Future[opwire.Result]) -> None:
        error = future.exception()
        if error is None:
            self._store_results(future.result().outputs)
            self._future, self._attempt_count = None, 0
            # The future's callback holds this list, and that cycle would keep the results.
            self._ended.clear()
        elif is_session_loss(error) and self._attempt_count == 1:
            self.prepare()
            self.submit()
        else:
            raise error

    def _store_results(self, results: Sequence[Any]) -> None:
        inputs = self.inputs
        is_repeatable = any(value.keeps_host for value in inputs) and all(
            value.host is not None and (value.keeps_host or value.layout.nbytes <= SMALL_BYTES)
            for value in inputs
        )
        for index in self._program.channel_last_outputs:
            if (value := self._outputs[index]()) is not None:
                value.is_channel_last = True
        for reference, result in zip(self._outputs, results, strict=True):
            if (value := reference()) is None:
                continue
            if not isinstance(result, opwire.Tensor):
                value.host = to_tensor(result)
                stats.bytes_received += result.nbytes
            else:
                value.tensor = result
                self.server.residents.add(value)
                if value.trace is None:
                    release_host(value)
                elif is_repeatable:
                    value.origin = self
            value.server, value.trace, value.previous = self.server, None, None

    def explain_error(
        self, error: Exception, records: Sequence[Record]
    ) -> tuple[Exception, int | None]:
        """Names the PyTorch op in place of the graph's node, and returns its record's index too."""
        match = re.match(r"node '(\d+)' \(\w+\): ", getattr(error, "message", ""))
        index = self._program.record_indices.get(int(match[1])) if match else None
        if not isinstance(error, opwire.Error) or match is None or index is None:
            return error, None
        fragment, *_, location = records[index]
        cause = fragment.failure_message or error.message[match.end() :]
        message = f"{fragment.name}{f' at {location}' if location else ''}: {cause}"
        return opwire.Error(error.code, message, error.request_id), index


def release_host(value: Value) -> None:
    """Drops this process's copy of a large value that a server holds."""
    if not value.keeps_host and value.layout.nbytes > SMALL_BYTES and value.is_resident():
        value.host = None
