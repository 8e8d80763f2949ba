"""Times the same calls through each way in: first and steady, small and ten times larger."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import opwire
from local_server import LocalServer
from opwire.v1 import opwire_pb2 as pb

_CALLS = (
    ("relu", [(32,)]),
    ("relu", [(1_000_003,)]),
    ("relu", [(10_000_030,)]),
    ("conv2d", [(1, 24, 61, 59), (40, 24, 3, 3)]),
    ("conv2d", [(10, 24, 61, 59), (40, 24, 3, 3)]),
)


def _milliseconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _time_call(address: str, op: str, arrays: list[Any], folder: Path) -> list[float]:
    files = [folder / f"{i}.npy" for i in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
    command = [sys.executable, "-m", "opwire", "run", op, *map(str, files)]
    command += ["--address", address, "--out", str(folder / "results")]
    options = [("grpc.max_receive_message_length", -1)]
    with opwire.Client(address) as client, grpc.insecure_channel(address, options) as channel:
        execute = channel.unary_unary(
            "/opwire.v1.Opwire/Execute",
            pb.ExecuteRequest.SerializeToString,
            pb.ExecuteResponse.FromString,
        )

        def by_execute() -> object:
            tensors = [pb.Tensor(dtype=pb.F32, shape=a.shape, data=a.tobytes()) for a in arrays]
            return execute(pb.ExecuteRequest(op=op, inputs=tensors)).outputs[0].data

        client.put(np.zeros(1))  # Connects.
        return [
            _milliseconds(lambda: client.run(op, arrays), 1),
            _milliseconds(lambda: client.run(op, arrays), 15),
            _milliseconds(by_execute, 15),
            _milliseconds(lambda: subprocess.run(command, check=True, capture_output=True), 3),
        ]


def time_interfaces(server: LocalServer) -> None:
    random = np.random.default_rng(0)
    print(f"  {'ms':<28}{'first call':>11}{'Python':>9}{'Execute':>9}{'command':>9}")
    for op, shapes in _CALLS:
        arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
        with tempfile.TemporaryDirectory() as folder:
            times = _time_call(server.address, op, arrays, Path(folder))
        print(f"  {f'{op} {list(shapes[0])}':<30}", *(f"{each:8.2f}" for each in times))
