"""Starts an opwire server on free loopback ports, for the examples, tests and benchmarks."""

from __future__ import annotations

import http.client
import os
import re
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import IO

_BUILT = Path(__file__).resolve().parents[1] / "build/release/bin/opwire-server"


class LocalServer:
    """Runs $OPWIRE_SERVER with `flags` until `stop`, or the end of a `with` block."""

    def __init__(
        self,
        *flags: str,
        listen: str = "127.0.0.1:0",
        environment: Mapping[str, str] | None = None,
        log: IO[str] | None = None,
    ) -> None:
        self.program = Path(os.environ.get("OPWIRE_SERVER", _BUILT))
        self.process = subprocess.Popen(
            [self.program, "--listen", listen, "--metrics-listen", "127.0.0.1:0", *flags],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment,
        )
        try:
            assert self.process.stdout is not None
            ready = re.search(r"ready: grpc=(\S+) metrics=(\S+)", self.process.stdout.readline())
            if ready is None:
                raise RuntimeError(f"{self.program} did not start")
        except BaseException:
            self.stop()
            raise
        self.address: str = ready[1]
        self.metrics_address: str = ready[2]

    def metrics(self) -> str:
        """The text of /metrics."""
        connection = http.client.HTTPConnection(self.metrics_address, timeout=10)
        try:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `name` that have these labels."""
        samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.metrics(), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in samples if all(w in found for w in wanted))

    def stop(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # A suspended process cannot act on SIGTERM.
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()

    def __enter__(self) -> LocalServer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
