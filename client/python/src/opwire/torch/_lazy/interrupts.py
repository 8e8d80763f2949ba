"""Keeps other Python code from running in the middle of a change to the recorder's state."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Ctrl-C, timers, and those on which a training job saves a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGVTALRM", "SIGPROF")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Runs signal handlers and the garbage collector after the block, which must be short."""
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    received: list[tuple[int, Any]] = []
    was_collecting = gc.isenabled()
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append((number, frame)))
        gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)
