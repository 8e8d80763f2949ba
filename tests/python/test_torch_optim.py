"""The resident optimisers, beside PyTorch's."""

import copy
import io

import pytest

import opwire
from torch_support import (
    assert_close,
    batch,
    count_since,
    grads,
    randn,
    small_network,
    torch,
    twins,
    weighted_sum,
)

NEW_PLANS = {"cache": "plan", "result": "miss"}
MOMENTUM = {"lr": 0.05, "momentum": 0.9}
# Batch norm leaves the first bias a gradient of rounding error, which a tiny eps would amplify.
ADAM = {"lr": 0.05, "eps": 1e-4}


@pytest.fixture
def pair(client):
    return twins(small_network(), client)


def step(module, optimizer, seed, set_to_none=True):
    optimizer.zero_grad(set_to_none)
    loss = module(batch(seed)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def both(pair, action):
    """Runs `action(module, optim)` with PyTorch's optimisers and ours, and compares."""
    expected, actual = (
        (action(module, optim), module.state_dict(), grads(module))
        for module, optim in zip(pair, (torch.optim, opwire.torch.optim), strict=True)
    )
    assert_close(actual, expected)


def state_of(optimizer):
    states = optimizer.state_dict()["state"]
    return [sorted(states[index].items()) for index in sorted(states)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.05}),
        ("SGD", MOMENTUM | {"dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", MOMENTUM | {"nesterov": True, "maximize": True, "lr": 0.001}),
        ("AdamW", ADAM),
        ("AdamW", ADAM | {"amsgrad": True, "betas": (0.8, 0.7), "weight_decay": 0.2}),
    ],
)
def test_ten_steps_match(pair, name, options):
    def train(module, optim):
        optimizer = getattr(optim, name)(module.parameters(), **options)
        return [step(module, optimizer, seed) for seed in range(10)], state_of(optimizer)

    both(pair, train)


@pytest.mark.parametrize(("name", "options"), [("SGD", MOMENTUM), ("AdamW", ADAM)])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_moves_only_the_batch_the_outputs_and_their_gradients(
    server, client, name, options, set_to_none
):
    remote = opwire.torch.remote(small_network().double(), client)
    optimizer = getattr(opwire.torch.optim, name)(remote.parameters(), **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    for seed in range(4):
        before = opwire.torch.get_stats()
        plan_count = server.metric("opwire_cache_lookups_total", **NEW_PLANS)
        step(remote, optimizer, seed, set_to_none)
        schedule.step()
        opwire.torch.synchronize()
    counts = count_since(before)
    assert server.metric("opwire_cache_lookups_total", **NEW_PLANS) == plan_count
    assert (counts.round_trips, counts.bytes_received) == (1, 4 * 3 * 8)
    # The rest is the optimiser's scalars.
    assert 0 < counts.bytes_sent - batch(0).nbytes - counts.bytes_received <= 7 * 8


def test_groups_schedules_accumulation_and_a_local_head(pair):
    def train(module, optim):
        first, *rest = module.parameters()
        head, idle = (torch.nn.Parameter(randn(3, seed=seed)) for seed in range(2))
        optimizer = optim.SGD([{"params": [first], "weight_decay": 0.1}], **MOMENTUM)
        optimizer.add_param_group({"params": [*rest, head, idle], "lr": 0.01})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=5)
        for seed in range(4):
            module.zero_grad(set_to_none=False)
            head.grad = None
            first.requires_grad_(seed != 2)  # It still decays, having a gradient of zero.
            for part in range(3):
                (module(batch(3 * seed + part)) * head).square().mean().backward()
            optimizer.step()
            schedule.step()
        return head, idle, state_of(optimizer)

    both(pair, train)


def test_local_code_sees_current_weights_and_gradients(pair):
    def train(module, optim):
        optimizer = optim.AdamW(module.parameters(), **ADAM)
        weight, seen = module.get_parameter("4.weight"), []
        module.get_parameter("1.bias").register_hook(lambda grad: grad * 2)
        for seed in range(4):
            optimizer.zero_grad()
            x = batch(seed).requires_grad_()
            seen += torch.autograd.grad(weighted_sum(module(x)), [x, weight])
            (weighted_sum(module(x)) + weight.square().sum()).backward()
            if seed % 2:
                seen.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5))
            optimizer.step()
            if seed == 1:
                weight.data.clamp_(-0.1, 0.1)
            seen.append(module.get_buffer("1.running_mean").clone())
        return seen

    both(pair, train)


def test_clipping_on_the_server(pair):
    def train(module, optim):
        clip = (torch.nn.utils if optim is torch.optim else opwire.torch).clip_grad_norm_
        optimizer, norms = optim.SGD(module.parameters(), **MOMENTUM), []
        for seed, limit in enumerate((0.1, 1e6, 0.5)):
            optimizer.zero_grad()
            (weighted_sum(module(batch(seed))) + module.get_parameter("4.bias").sum()).backward()
            before = opwire.torch.get_stats()
            norms.append(clip(module.parameters(), limit))
            optimizer.step()
            assert count_since(before).bytes_received < 200
        return norms

    both(pair, train)


def test_the_original_module_and_its_copies_are_current(client):
    original = small_network().double()
    local, remote = twins(original, client)
    ours = opwire.torch.optim.SGD(original.parameters(), **MOMENTUM)
    theirs = torch.optim.SGD(local.parameters(), **MOMENTUM)

    def pickled(module):
        file = io.BytesIO()
        torch.save(module, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    for seed, view in enumerate((lambda m: m, copy.deepcopy, pickled)):
        step(local, theirs, seed)
        step(remote, ours, seed)
        assert_close(view(original).state_dict(), local.state_dict())
    step(local, theirs, 5)
    step(remote, ours, 5)
    assert_close(remote.eval()(batch(6, size=2)), local.eval()(batch(6, size=2)))
    assert_close(copy.deepcopy(remote)(batch(7)), local(batch(7)))


@pytest.mark.parametrize(("name", "options"), [("SGD", MOMENTUM), ("AdamW", ADAM)])
def test_checkpoints_go_to_and_from_pytorch(pair, name, options):
    def train(module, optim):
        ours, theirs = (
            getattr(o, name)(module.parameters(), **options) for o in (optim, torch.optim)
        )
        step(module, ours, 0)
        file = io.BytesIO()
        torch.save((module.state_dict(), ours.state_dict()), file)
        step(module, ours, 1)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        module.load_state_dict(weights)
        theirs.load_state_dict(state)
        step(module, theirs, 2)
        ours.load_state_dict(theirs.state_dict())
        return ours.step(lambda: step(module, ours, 3)), state_of(ours)

    both(pair, train)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_views_stay_current(pair):
    def train(module, optim):
        early_views = list(module.state_dict().values())
        optimizer = optim.SGD(module.parameters(), **MOMENTUM)
        views = list(module.state_dict().values())
        history = []
        for seed in range(3):
            step(module, optimizer, seed)
            views[-1][0] = seed
            history.append([view.clone() for view in (*views, *early_views[:-1])])
            history.append(module.get_parameter("0.bias").new_tensor(views[1]))
        return history

    both(pair, train)


def test_closing_the_client_brings_the_parameters_back(server):
    with opwire.Client(server.address) as client:
        local, remote = twins(small_network(), client)
        pairs = (local, torch.optim), (remote, opwire.torch.optim)
        optimizers = [optim.AdamW(module.parameters(), **ADAM) for module, optim in pairs]
        for module, optimizer in zip((local, remote), optimizers, strict=True):
            step(module, optimizer, 0)
    assert_close(
        (remote.state_dict(), state_of(optimizers[1])),
        (local.state_dict(), state_of(optimizers[0])),
    )
    assert all(each.is_cpu for each in (*remote.parameters(), *remote.buffers(), *grads(remote)))


def test_parameters_of_no_remote_module_are_an_error():
    module = small_network().double()
    with pytest.raises(ValueError, match=r"opwire\.torch\.remote"):
        step(module, opwire.torch.optim.SGD(module.parameters(), 0.1), 0)
