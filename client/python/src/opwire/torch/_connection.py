"""Chooses the device's server, and reports on its use."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import opwire
from opwire.torch._fallback import Policy
from opwire.torch._lazy.recorder import get_default_address, recorder
from opwire.torch._lazy.server import Stats, stats


def connect(
    target: str | Iterable[str] | opwire.Client | None = None,
    *,
    device: str = "auto",
    cpu_fallback: bool = True,
    allow_tf32: bool = False,
    **client_options: Any,
) -> opwire.Client:
    """Chooses where the `opwire` device computes, and returns the Client for that.

    Tensors that an earlier server holds stay there, and so does what is computed from them.

    Args:
        target: A Client, or what its constructor takes. Default: $OPWIRE_ADDRESS.
        device: As in `Client.run`, and so is `allow_tf32`.
        cpu_fallback: Whether an op that the server lacks runs in this process, or is an error.
        client_options: Those of `Client`, such as `token`.
    """
    if isinstance(target, opwire.Client) and client_options:
        raise TypeError(f"connect() got a Client, which cannot take {', '.join(client_options)}")
    if not isinstance(target, opwire.Client):
        target = opwire.Client(target or get_default_address(), **client_options)
    with recorder.lock:
        recorder.default_server = recorder.make_server(target, device=device, allow_tf32=allow_tf32)
        Policy.allows_cpu = cpu_fallback
    return target


def synchronize() -> None:
    """Waits for every recorded op, and raises the error of one that has failed."""
    recorder.synchronize()


def get_stats() -> Stats:
    """A copy of the counts of requests, round trips, bytes, graphs and fallback ops."""
    with recorder.lock:
        return copy.deepcopy(stats)
