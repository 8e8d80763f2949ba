"""The remote peer: torch.distributed.rpc to a second process, over loopback TCP only."""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import rpc

from context import Settings
from torch_ops import configure_torch, evaluate
from workloads import Problem

NAME = "torch.distributed.rpc over TCP"
_WORKER = "worker"


class RpcPeer:
    def __init__(self, device: str) -> None:
        self._device = device

    def call(self, problem: Problem) -> Any:
        return self.submit(problem).wait()

    def submit(self, problem: Problem) -> Any:
        case = problem.case
        if self._device == "cpu" and not case.grad and case.op == "relu":
            # A built-in operator skips pickling and the worker's interpreter.
            return rpc.rpc_async(_WORKER, torch.relu, tuple(problem.tensors))
        arguments = (self._device, case.op, case.attrs, problem.tensors, problem.output_grad)
        return rpc.rpc_async(_WORKER, _serve, arguments)


@contextlib.contextmanager
def start_rpc_peer(settings: Settings) -> Iterator[RpcPeer]:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{folder}/meeting"
        program = f"import torch_rpc; torch_rpc.work({meeting!r}, {settings.threads})"
        with subprocess.Popen([sys.executable, "-c", program]) as worker:
            try:
                _join("caller", 0, meeting)
                yield RpcPeer(settings.torch_device)
                rpc.shutdown()
                worker.wait(30)
            finally:
                worker.kill()


def work(meeting: str, threads: int) -> None:
    configure_torch(threads)
    _join(_WORKER, 1, meeting)
    rpc.shutdown(timeout=0)  # Serves until the caller shuts down too.


def _join(name: str, rank: int, meeting: str) -> None:
    warnings.filterwarnings("ignore", message=".*deprecated since")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=meeting, num_worker_threads=2, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(
    device: str,
    op: str,
    attrs: Mapping[str, Any],
    inputs: Sequence[torch.Tensor],
    output_grad: torch.Tensor | None,
) -> list[torch.Tensor]:
    inputs = [tensor.to(device) for tensor in inputs]
    output_grad = None if output_grad is None else output_grad.to(device)
    return [result.cpu() for result in evaluate(op, attrs, inputs, output_grad)]
