"""A network's loss and gradients as one bf16 graph on a GPU, beside eager and compiled PyTorch."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import opwire
from context import Context, plain_environment
from gpu_timing import time_server, time_torch
from graphs import GraphCase
from local_server import LocalServer
from networks import BATCH, NETWORKS, SIDE, make_network, make_training_case
from report import Row, Table
from workloads import to_array

# Two bf16 implementations of fifty layers differ by rounding alone.
_LOSS_TOLERANCE = 0.02


def run(context: Context) -> None:
    if context.settings.device != "gpu":
        return
    eager = Table("Training graphs, bf16", "eager PyTorch", worst_target=1.5)
    compiled = Table("Training graphs, bf16", "torch.compile with CUDA graphs", worst_target=1)
    count = 10 if context.settings.quick else 30
    for name in filter(context.settings.selects, NETWORKS):
        network = make_network(name).to("cuda", torch.bfloat16)
        case = make_training_case(network, "bf16")
        images = torch.randn(BATCH, SIDE, SIDE, 3, device="cuda", dtype=torch.bfloat16)
        labels = torch.randint(1000, [BATCH], device="cuda")
        tensors = network.state_dict() | {"images": images, "labels": labels}
        arrays = [to_array(tensors[entry["name"]]) for entry in case.inputs]
        if name == "resnet50":
            _time_first_calls(name, case, arrays)

        run_ours = _prepare_step(context.client, case, arrays)
        our_loss = float(run_ours().outputs[0].numpy())
        our_time = time_server(run_ours, count)
        network.to(memory_format=torch.channels_last)
        peers: list[tuple[Table, Any]] = [(eager, network)]
        if not context.settings.quick:
            peers.append((compiled, torch.compile(network, mode="reduce-overhead")))
        for table, model in peers:
            run_peer = _prepare_peer_step(model, images.movedim(-1, 1), labels)
            error = abs(our_loss / run_peer().item() - 1)
            disagreement = None if error <= _LOSS_TOLERANCE else f"the losses differ by {error:.1e}"
            row = Row(name, our_time, time_torch(run_peer, count), disagreement=disagreement)
            context.report.add(table, row)


def _prepare_step(
    client: opwire.Client, case: GraphCase, arrays: list[Any]
) -> Callable[[], opwire.Result]:
    graph = client.define(case.make_graph())
    inputs = client.put_many(arrays, device="gpu")
    one = client.put(np.ones((), opwire.bfloat16), device="gpu")
    wrt = [entry["name"] for entry in case.inputs if entry["has_gradient"]]
    return lambda: client.run(graph, inputs, output_grads=[one], wrt=wrt, keep=True, device="gpu")


def _prepare_peer_step(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor
) -> Callable[[], torch.Tensor]:
    parameters = list(model.parameters())

    def run_step() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        torch.autograd.grad(loss, parameters)
        return loss.detach()

    return run_step


def _time_first_calls(name: str, case: GraphCase, arrays: list[Any]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        flags = "--require-gpu", "--kernel-cache-dir", directory
        environment = plain_environment() | {"CUDA_CACHE_DISABLE": "1"}
        for state, target in (("cold", 10), ("from the disk cache", 2)):
            start = time.perf_counter()
            with (
                LocalServer(*flags, environment=environment) as server,
                opwire.Client(server.address) as client,
            ):
                start_up = time.perf_counter() - start
                run_step = _prepare_step(client, case, arrays)
                start = time.perf_counter()
                run_step()
                seconds = time.perf_counter() - start
            print(f"\nFirst call of {name}, {state}: {seconds:.1f} s, after a start-up of", end=" ")
            print(f"{start_up:.1f} s; target {target} s {'met' if seconds <= target else 'MISSED'}")
