"""Agreement with real PyTorch, where the meaning of an op is subtle. See ./dev install torch."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import support

torch = pytest.importorskip("torch")
F = torch.nn.functional


def random(*shape, seed=0):
    return support.random(*shape, dtype=np.float64, seed=seed)


def agree(client, op, inputs, attrs, function):
    tensors = [torch.tensor(x, requires_grad=x.dtype == np.float64) for x in inputs]
    y = function(*tensors)
    dy = np.asarray(random(*y.shape, seed=9))
    y.backward(torch.tensor(dy))
    ours = client.run(op, inputs, attrs, output_grads=[dy])
    for got, want in zip(
        [ours.outputs[0], *ours.grads], [y, *(t.grad for t in tensors)], strict=True
    ):
        if want is not None:
            assert_allclose(got, want.detach().numpy(), rtol=1e-11, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("op", "attrs", "function"),
    [
        ("hard_swish", {}, F.hardswish),
        ("leaky_relu", {}, F.leaky_relu),
        ("silu", {}, F.silu),
        ("gelu", {}, F.gelu),
        ("gelu", {"approximate": True}, lambda x: F.gelu(x, approximate="tanh")),
        ("tanh", {}, torch.tanh),
        ("elu", {"alpha": 0.5}, lambda x: F.elu(x, 0.5)),
        ("softplus", {"beta": 4}, lambda x: F.softplus(x, 4)),
        ("log_softmax", {}, lambda x: x.log_softmax(-1)),
        ("pow", {"factor": 3}, lambda x: x**3),
        ("abs", {}, torch.abs),
        ("clip", {"min": 3, "max": 2}, lambda x: x.clamp(3, 2)),
        ("clip", {"min": -3, "max": 1, "gradient_at_bounds": False}, lambda x: F.hardtanh(x, -3)),
        # F.hardsigmoid's gradient is a sixth rounded to f32, even in f64.
        ("hard_sigmoid", {}, lambda x: F.relu6(x + 3) / 6),
    ],
)
def test_activations_and_their_corners(client, op, attrs, function):
    agree(client, op, [np.arange(-64, 65) / 8], attrs, function)


@pytest.mark.parametrize(("op", "function"), [("max", torch.amax), ("min", torch.amin)])
def test_ties_of_reductions(client, op, function):
    agree(client, op, [random(5, 6, 7).round()], {"axis": [0, 2]}, lambda x: function(x, (0, 2)))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_weights_and_smoothing(client, reduction):
    attrs = {"reduction": reduction, "label_smoothing": 0.2, "ignore_index": 2}
    inputs = [random(6, 5), np.array([0, 4, 2, 1, 1, 3]), np.abs(random(5, seed=1))]

    def function(logits, labels, weight):
        return F.cross_entropy(logits, labels, weight.detach(), **attrs)

    agree(client, "softmax_cross_entropy", inputs, attrs, function)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_ties(client, op):
    agree(client, op, [random(5, 6).round(), random(6, seed=1).round()], {}, getattr(torch, op))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_same_cells(client, mode):
    # Some of these sizes make the f32 product fall just short of a whole number.
    choices = [{"size": size} for size in (1, 5, 22, 41, 46, 47, 82, 94)]
    choices += [{"scale_factor": factor} for factor in (0.6, 1.7, 2, 3, 3.3)]
    for cells, choice in itertools.product((2, 6, 14, 26, 30, 62), choices):
        x = support.random(1, 4, 2, cells)
        ours = client.run("interpolate", [x], {"mode": mode, **choice}).outputs[0]
        # At exact ties, PyTorch's other CPU kernel for nearest-exact disagrees with this one.
        theirs = torch.tensor(x).to(memory_format=torch.channels_last)
        assert_array_equal(ours, F.interpolate(theirs, mode=mode, **choice), str(choice))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("shape", "mode", "choice"),
    [
        ((2, 3, 7), "linear", {"size": 1}),
        ((2, 3, 1), "linear", {"size": 4}),
        ((2, 3, 5, 7), "bilinear", {"size": (11, 4)}),
        ((2, 3, 5, 7), "bilinear", {"scale_factor": 2}),
        ((2, 3, 5, 7), "bilinear", {"scale_factor": (1.7, 0.6)}),
        ((1, 2, 3, 4, 5), "trilinear", {"size": (5, 4, 8)}),
    ],
)
def test_linear_interpolation(client, shape, mode, choice, align_corners):
    attrs = {"mode": mode, "align_corners": align_corners, **choice}
    agree(client, "interpolate", [random(*shape)], attrs, lambda x: F.interpolate(x, **attrs))


@pytest.mark.parametrize(
    "attrs",
    [
        {"pad": (2, 1, 0, 3), "mode": "reflect"},
        {"pad": (7, 1, 0, 3), "mode": "replicate"},
        {"pad": (5, 1, 4, 3), "mode": "circular"},
        {"pad": (2, -1, -2, 3, 1, 0), "value": 1.5},
    ],
)
def test_pad(client, attrs):
    agree(client, "pad", [random(2, 3, 4, 5)], attrs, lambda x: F.pad(x, **attrs))


@pytest.mark.parametrize(
    "attrs",
    [
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"stride": (3, 1), "padding": (4, 0), "dilation": (1, 3), "output_padding": 2},
    ],
)
def test_transposed_convolution(client, attrs):
    inputs = [random(2, 4, 5, 6), random(4, 3, 3, 2, seed=1), random(6, seed=2)]
    attrs = {"groups": 2, **attrs}
    agree(client, "conv2d_transpose", inputs, attrs, lambda *t: F.conv_transpose2d(*t, **attrs))


def test_norms(client):
    x, scale, bias = random(2, 6, 4, 5), random(4, 5, seed=1), random(4, 5, seed=2)
    agree(
        client,
        "layer_norm",
        [x, scale, bias],
        {"begin_norm_axis": -2},
        lambda x, *p: F.layer_norm(x, (4, 5), *p),
    )
    inputs = [x, random(6, seed=1), random(6, seed=2)]
    agree(client, "group_norm", inputs, {"groups": 2}, lambda x, *p: F.group_norm(x, 2, *p))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("labels", [[[0, 1, 2], [3, 1, 1]], [[1, 1, 1], [1, 1, 1]]])
def test_cross_entropy(client, reduction, labels):
    attrs = {"reduction": reduction, "ignore_index": 1}
    inputs = [random(2, 4, 3), np.array(labels)]
    agree(
        client,
        "softmax_cross_entropy",
        inputs,
        {"axis": 1, **attrs},
        lambda *t: F.cross_entropy(*t, **attrs),
    )


def descend(optimizer_type, options, our_step):
    """Takes ten steps, at a falling rate, both ways."""
    ours = random(3, 4)
    theirs = torch.tensor(ours)
    optimizer = optimizer_type([theirs], lr=1, **options)
    for step in range(10):
        grad, rate = random(3, 4, seed=step + 1) / (1 + step**2), 0.1 * 0.9**step
        theirs.grad, optimizer.param_groups[0]["lr"] = torch.tensor(grad), rate
        optimizer.step()
        ours = our_step([ours, grad, np.array(rate)])
        assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"dampening": 0.5},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01},
    ],
)
def test_sgd(client, options):
    state = []

    def step(inputs):
        param, *state[:] = client.run("sgd", inputs + state, options).outputs
        return param

    descend(torch.optim.SGD, options, step)


@pytest.mark.parametrize(
    ("options", "attrs"),
    [
        ({}, {}),
        ({"betas": (0.0, 0.5), "amsgrad": True}, {"beta1": 0, "beta2": 0.5}),
        (
            {"eps": 0.1, "weight_decay": 0.3, "maximize": True},
            {"epsilon": 0.1, "weight_decay": 0.3, "maximize": True},
        ),
    ],
)
def test_adamw(client, options, attrs):
    zeros = np.zeros((3, 4))
    state = [zeros, zeros, np.array(0)] + [zeros] * options.get("amsgrad", False)

    def step(inputs):
        param, *state[:] = client.run("adamw", inputs + state, attrs).outputs
        return param

    descend(torch.optim.AdamW, options, step)
    assert state[2] == 10
