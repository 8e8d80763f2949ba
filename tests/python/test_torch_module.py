"""A remote module in the ways that people use modules, with PyTorch's own optimisers."""

import collections
import copy
import gc
import subprocess
import sys
import time

import pytest

import opwire
from torch_support import (
    Function,
    assert_close,
    assert_same_training_pass,
    batch,
    count_since,
    grads,
    randn,
    small_network,
    torch,
    twins,
    weighted_sum,
)

nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture
def pair(client):
    return twins(small_network(), client)


def both(pair, action):
    """Does the same with each module, and compares the results, gradients and state."""
    expected, actual = ((action(m), grads(m), m.state_dict()) for m in pair)
    assert_close(actual, expected)


def test_importing_opwire_does_not_import_pytorch():
    code = "import opwire, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_with_a_fused_optimiser_then_evaluating(pair):
    def train(module):
        optimizer = torch.optim.AdamW(module.parameters(), 0.1, eps=1e-3, fused=True)
        for step, size in enumerate((4, 4, 3, 4)):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            weighted_sum(module(batch(step, size))).backward()
            optimizer.step()
        module.eval()
        with torch.no_grad():
            plain = module(batch(8))
        with torch.inference_mode():
            return plain, module(batch(9)).clone(), plain.requires_grad, module.training

    both(pair, train)


def test_weights_travel_only_when_their_content_changes(pair):
    local, remote = (module.eval() for module in pair)
    x = batch(0)

    def uploaded():
        before = opwire.torch.get_stats()
        assert_close(remote(x), local(x))
        return count_since(before).bytes_sent - x.nbytes

    uploaded()
    remote.load_state_dict(local.state_dict())
    assert uploaded() == 0
    for module in pair:
        module.get_parameter("4.weight").data[1, 5] += 1
    assert uploaded() == local[4].weight.nbytes
    for module in pair:
        module.get_buffer("1.running_var").numpy()[0] = 3
        module.get_parameter("0.bias").data = randn(6)
    assert uploaded() == 2 * 6 * 8


def test_several_passes_retained_graphs_and_chosen_gradients(pair):
    def action(module):
        x = batch(2).requires_grad_()
        first, second = module(batch(0)), module(batch(1))
        weighted_sum(first).backward(retain_graph=True)
        weighted_sum([first, second.mul_(2)]).backward()
        with pytest.raises(RuntimeError, match="retain_graph"):
            first.sum().backward()
        weight = module.get_parameter("0.weight")
        return torch.autograd.grad(weighted_sum(module(x)), [x, weight])

    both(pair, action)


def test_structures_unused_outputs_and_frozen_shared_or_idle_parameters(client):
    Heads = collections.namedtuple("Heads", "main extra")

    def function(m, x, *, gain, offset):
        hidden = m.twin(m.trunk(x)) * gain + offset["value"]
        return {"heads": Heads(m.main(hidden), m.extra(hidden).log()), "rest": (None, 3, x)}

    layers = {name: nn.Linear(3, 3) for name in ("trunk", "twin", "main", "extra", "idle")}
    layers["twin"].weight = layers["trunk"].weight
    layers["main"].bias.requires_grad_(False)
    pair = twins(Function(function, **layers), client)

    def action(module, gain, loss):
        x = randn(3, 2).t()
        result = module(x, gain=gain, offset={"value": x})
        loss(result["heads"]).backward()
        return result["heads"].main, result["rest"]

    for gain in (2, 2, 3):  # The unused head holds NaN, which must reach no gradient.
        both(pair, lambda module, gain=gain: action(module, gain, lambda h: h.main.sum()))
    assert pair[1].extra.weight.grad is None
    both(pair, lambda module: action(module, 3, lambda h: h.main.sum() + h.extra.nansum()))


def test_changes_to_modes_attributes_and_submodules_are_followed(client):
    module = Function(
        lambda m, x: m.drop(x) * m.gain * m.table + m.more[-1], drop=nn.Dropout(), gain=2.0
    )
    module.table, module.more = randn(5), [1]
    pair = twins(module, client)
    changes = [
        lambda m: None,
        lambda m: m.drop.eval(),
        lambda m: m.more.append(2),
        lambda m: setattr(m, "gain", 3.0),
        lambda m: setattr(m, "table", randn(5, seed=1)),
        lambda m: setattr(m, "table", randn(5, 1, 2, seed=2).expand(5, 3, 2).permute(1, 2, 0)),
        lambda m: setattr(m, "drop", nn.Tanh()),
    ]
    for change in changes:
        for each in pair:
            change(each)
        for _ in range(2):
            assert_same_training_pass(*pair, randn(5))


def test_no_grad_blocks_and_changes_in_place(client):
    def function(m, x, log):
        log += 1
        x.relu_()
        with torch.no_grad():
            m.average.mul_(0.5).add_(x.mean(0))
            size = x.abs().sum()
        return x / size + m.average

    module = Function(function)
    module.register_buffer("average", randn(3))

    def action(module):
        x, log = randn(2, 3).requires_grad_(), randn(2)
        doubled = 2 * x
        weighted_sum([module(doubled, log), doubled]).backward()
        return x.grad, log

    both(twins(module, client), action)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]
)
def test_other_types_in_channels_last(client, dtype, tolerance):
    module = small_network().to(dtype, memory_format=torch.channels_last)
    local, remote = copy.deepcopy(module), opwire.torch.remote(module, client)
    x = batch(0).to(dtype, memory_format=torch.channels_last)
    assert_same_training_pass(local, remote, x, tolerance=tolerance)


def test_saved_activations_are_freed_with_or_without_a_backward_pass(start_server):
    server = start_server()

    def settles_below(limit):
        deadline = time.monotonic() + 10
        while server.metric("opwire_memory_bytes", use="resident") >= limit:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    x = randn(1 << 18).requires_grad_()
    with opwire.Client(server.address) as client:
        remote = opwire.torch.remote(nn.Tanh(), client)
        gc.disable()
        try:
            y = remote(x)
            assert server.metric("opwire_memory_bytes", use="resident") >= x.nbytes
            del y
            settles_below(x.nbytes)
            loss = remote(x).sum()
            loss.backward()
            settles_below(x.nbytes)
        finally:
            gc.enable()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def count_calls(m, x):
    m.calls += 1
    return x * m.calls


def clamp_unseen(_, x):
    x = x * 2
    with torch.no_grad():
        x.clamp_(0, 1)
    return x


def hook_inside(_, x):
    y = x * 2
    y.register_hook(torch.neg)
    return y


def hooked():
    module = nn.Sequential(nn.ReLU())
    module[0].register_forward_hook(lambda _, __, y: y * 2)
    return module


@pytest.mark.parametrize(
    "module",
    [
        Function(lambda _, x: Reverse.apply(x) * 2),
        Function(count_calls, calls=0),
        Function(clamp_unseen),
        Function(hook_inside),
        Function(lambda _, x: x * 2 if x.sum() > 0 else x * 3),
        Function(lambda _, x: x + torch.rand(4) * torch.rand_like(x) + torch.arange(4)),
        Function(lambda _, x: checkpoint(nn.Dropout(), x.exp(), use_reentrant=False)),
        hooked(),
        nn.InstanceNorm1d(3, track_running_stats=True),
    ],
)
def test_forward_may_be_any_python(client, module):
    pair = twins(module, client)
    for _ in range(2):
        assert_same_training_pass(*pair, randn(2, 3, 4))


def test_packed_sequences_and_containers_that_forward_fills(client):
    def function(m, packed, lengths):
        lengths.append(len(packed.batch_sizes))
        return nn.utils.rnn.pad_packed_sequence(m.layer(packed)[0])

    def action(module):
        lengths = []
        return module(nn.utils.rnn.pack_padded_sequence(randn(4, 2, 3), [4, 2]), lengths), lengths

    both(twins(Function(function, layer=nn.GRU(3, 2)), client), action)


def test_second_derivatives(pair):
    def action(module):
        x = batch(0).requires_grad_()
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad

    both(pair, action)


def test_the_cpus_autocast_is_rejected(pair):
    with torch.autocast("cpu"), pytest.raises(NotImplementedError, match=r'to\("opwire"\)'):
        pair[1](batch(0))
