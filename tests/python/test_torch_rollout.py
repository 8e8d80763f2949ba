"""Training while servers drain, die and restart."""

import copy
import signal
import time

import grpc
import pytest

import opwire
from torch_support import assert_close, batch, small_network, torch, twins

ADAM = {"lr": 0.05, "eps": 1e-4}
MOMENTS = ("before forward", "before backward", "between passes", "before step")


def network():
    return small_network().insert(4, torch.nn.Dropout(0.3))


def train(module, optimizer, steps, at=lambda step, moment: None):
    """Accumulates two passes a step, and calls `at` between every two calls to the server."""
    losses = []
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        at(step, "before forward")
        losses.append(module(batch(step)).square().mean())
        at(step, "before backward")
        losses[-1].backward()
        at(step, "between passes")
        module(batch(100 + step)).square().mean().backward()
        at(step, "before step")
        optimizer.step()
    return losses, module.state_dict(), optimizer.state_dict()["state"][0]["exp_avg"]


def trainers(client, optim=opwire.torch.optim):
    local, remote = twins(network(), client)
    theirs = torch.optim.AdamW(local.parameters(), **ADAM)
    return (local, theirs), (remote, optim.AdamW(remote.parameters(), **ADAM))


def home_of(servers):
    """The replica with the client's resident tensors."""
    running = [server for server in servers if server.process.poll() is None]
    return max(running, key=lambda server: server.metric("opwire_memory_bytes", use="resident"))


def test_a_drain_at_any_moment_changes_no_number(start_server):
    servers = [start_server("--no-gpu") for _ in range(len(MOMENTS) + 1)]

    def drain(step, moment):
        if (step, moment) in enumerate(MOMENTS, 1):
            process = home_of(servers).process
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0  # Gone before training makes another call.

    with opwire.Client([server.address for server in servers]) as client:
        local, remote = trainers(client)
        assert_close(train(*remote, range(6), drain), train(*local, range(6)))
    assert sum(server.process.poll() is None for server in servers) == 1


def test_a_drain_that_races_with_training_changes_no_number(start_server):
    servers = [start_server("--no-gpu") for _ in range(5)]
    drained = []

    def drain(step, moment):
        settled = all(process.poll() is not None for process in drained)
        if step and settled and (len(drained), moment) in enumerate(MOMENTS):
            drained.append(home_of(servers).process)
            drained[-1].send_signal(signal.SIGTERM)

    def steps():
        deadline = time.monotonic() + 60
        while len(drained) < len(servers) - 1 or drained[-1].poll() is None:
            assert time.monotonic() < deadline
            taken.append(len(taken))
            yield taken[-1]

    taken = []
    with opwire.Client([server.address for server in servers]) as client:
        local, remote = trainers(client)
        assert_close(train(*remote, steps(), drain), train(*local, taken), 1e-7)


def test_training_goes_on_after_a_restart_and_close_loses_nothing(start_server):
    server = start_server("--no-gpu")

    def restart(step, moment):
        if (step, moment) == (1, "before step"):
            server.stop()
            start_server("--no-gpu", listen=server.address)

    with opwire.Client(server.address) as client:
        local, remote = trainers(client)
        train(*remote, range(3), restart)
        remote[1].step()
    train(*local, range(3))
    local[1].step()
    assert_close(remote[0].state_dict(), local[0].state_dict())


def kill(server, start_server):
    server.process.kill()
    server.process.wait()
    start_server("--no-gpu", listen=server.address)


def test_a_crash_loses_nothing_with_a_local_optimiser(start_server):
    server = start_server("--no-gpu")

    def crash(step, moment):
        if (step, moment) == (1, "before backward"):
            kill(server, start_server)

    with opwire.Client(server.address) as client:
        local, remote = trainers(client, torch.optim)
        assert_close(train(*remote, range(3), crash), train(*local, range(3)))


def test_a_crash_is_an_error_until_a_checkpoint_is_loaded(start_server):
    server = start_server("--no-gpu")
    with opwire.Client(server.address) as client:
        local, (model, optimizer) = trainers(client)
        train(*local, range(2))
        train(model, optimizer, range(2))
        optimizer.step()
        opwire.torch.synchronize()
        kill(server, start_server)

        weight = model.get_parameter("0.weight")
        moments = optimizer.state[weight]["exp_avg"]
        for use in (lambda: model(batch(0)), weight.cpu, weight.grad.cpu, moments.sum().item):
            with pytest.raises(opwire.Error, match=r"resident state .* was lost") as raised:
                use()
            assert raised.value.code == grpc.StatusCode.NOT_FOUND

        model.load_state_dict(local[0].state_dict())
        optimizer.load_state_dict(copy.deepcopy(local[1].state_dict()))
        assert_close(train(model, optimizer, [2]), train(*local, [2]))
