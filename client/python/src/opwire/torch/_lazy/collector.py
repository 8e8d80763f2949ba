"""Keeps Python's cycle collector away from a long trace.

A trace holds about ten objects for each op until its request ends, and reference counts then free
them all. Meanwhile they would reach the oldest generation, and so cause a collection of the whole
heap every few steps, which doubles the client's time.
"""

import gc

# Above what a full trace allocates, so that other cycles are still collected.
_RAISED_THRESHOLD = 250_007

_original_threshold = 0


def raise_threshold() -> None:
    global _original_threshold
    threshold, *older = gc.get_threshold()
    if 0 < threshold < _RAISED_THRESHOLD:
        _original_threshold = threshold
        gc.set_threshold(_RAISED_THRESHOLD, *older)


def restore_threshold() -> None:
    """Leaves a threshold that the program has set meanwhile."""
    threshold, *older = gc.get_threshold()
    if threshold == _RAISED_THRESHOLD:
        gc.set_threshold(_original_threshold, *older)
