"""Times rivals in turns, so that a drifting machine treats them alike."""

import statistics
import time
from collections.abc import Callable
from typing import TypeAlias

Turn: TypeAlias = Callable[[float], float]
"""Makes calls for about the given seconds, and returns the seconds that a call takes."""

# OpenMP threads spin for a few milliseconds after their last job.
_SETTLE_SECONDS = 0.02
# A call this long is its own average, and gains nothing from a warm-up.
_LONG_CALL_SECONDS = 0.25


def turn_of(call: Callable[[], object]) -> Turn:
    """Drops the first call, which wakes the threads, and takes the median of the rest."""

    def turn(seconds: float) -> float:
        first = _seconds(call)
        if first > _LONG_CALL_SECONDS:
            return first
        times = [_seconds(call)]
        end = time.perf_counter() + seconds - times[0]
        while time.perf_counter() < end:
            times.append(_seconds(call))
        return statistics.median(times)

    return turn


class Stopwatch:
    def __init__(self, *, quick: bool) -> None:
        self._rounds = 2 if quick else 3
        self.turn_seconds = 0.04 if quick else 0.08

    def compare(self, *rivals: Turn, length: float = 1) -> list[float]:
        """Each rival's seconds a call, in its best turn. `length` stretches the turns."""
        best = [float("inf")] * len(rivals)
        for done in range(self._rounds):
            for index, turn in enumerate(rivals):
                if done and best[index] > 4 * _LONG_CALL_SECONDS:
                    continue
                time.sleep(_SETTLE_SECONDS)
                best[index] = min(best[index], turn(self.turn_seconds * length))
        return best

    def time(self, call: Callable[[], object]) -> float:
        return self.compare(turn_of(call))[0]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
