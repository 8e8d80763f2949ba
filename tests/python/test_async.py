"""Client.run_async."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from support import fails, random, resident_bytes, suspended, wait_until

pytestmark = pytest.mark.usefixtures("each_transport")

X = random(8)


async def start_tasks(coroutines):
    """Returns once each task has run to its first suspension."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.sleep(0)
    return tasks


@pytest.mark.parametrize("is_connected", [True, False], ids=["connected", "connecting"])
def test_the_event_loop_runs_while_600_calls_wait(server, client, is_connected):
    if is_connected:
        client.run("relu", [X])

    async def gather_results():
        # Only the event loop resumes the server, so a call that blocked it would time out.
        with suspended(server):
            tasks = await start_tasks(
                client.run_async("relu", [X * index], timeout=30) for index in range(600)
            )
        return await asyncio.gather(*tasks)

    outputs = [result.outputs[0] for result in asyncio.run(gather_results())]
    assert_array_equal(outputs, [np.maximum(X * index, 0) for index in range(600)])


def test_the_size_check_of_a_large_request_does_not_block(server, client):
    async def run_large_request():
        with suspended(server):
            (task,) = await start_tasks([client.run_async("relu", [X], {"name": "x" * (64 << 20)})])
        await task

    with fails("RESOURCE_EXHAUSTED", "--max-message-size"):
        asyncio.run(run_large_request())


def test_cancelling_the_task_cancels_the_request(start_server):
    server = start_server("--no-gpu")
    graph = opwire.Graph()
    x, w = graph.input("x"), graph.input("w")
    for _ in range(2000):
        x = graph.op("conv2d", [x, w], {"paddings": 7})
    graph.output(x)
    inputs = [np.zeros((1, 32, 64, 64), np.float32), np.zeros((32, 32, 15, 15), np.float32)]

    async def cancel_running_request(client):
        (task,) = await start_tasks([client.run_async(graph, inputs, keep=True)])
        wait_until(lambda: server.metric("opwire_memory_bytes", use="working") > 0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with opwire.Client(server.address) as client:
        asyncio.run(cancel_running_request(client))
        wait_until(lambda: server.metric("opwire_requests_total", code="CANCELLED") == 1)
        assert resident_bytes(server) == 0


def test_failures_are_raised_by_the_await(server, client):
    with fails("INVALID_ARGUMENT", "strids"):
        asyncio.run(client.run_async("relu", [X], {"strids": 1}))
    with suspended(server), fails("DEADLINE_EXCEEDED"):
        asyncio.run(client.run_async("relu", [X], timeout=0.05))
