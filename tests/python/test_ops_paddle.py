"""Paddle's spellings and defaults mean the same here. See ./dev install paddle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import random

paddle = pytest.importorskip("paddle")
F = paddle.nn.functional

IMAGE = [(2, 4, 5, 6)]
TRANSPOSED = [*IMAGE, (4, 3, 3, 3)]


def group_norm(x, scale, bias, **attrs):
    return F.group_norm(x, weight=scale, bias=bias, **attrs)


# Each op takes the keywords of Paddle's function as its attributes.
CASES = [
    ("leaky_relu", F.leaky_relu, IMAGE, {}),
    ("hard_sigmoid", F.hardsigmoid, IMAGE, {}),
    ("hard_swish", F.hardswish, IMAGE, {}),
    ("gelu", F.gelu, IMAGE, {"approximate": True}),
    ("scale", paddle.scale, IMAGE, {"scale": 2.0, "bias": 3.0, "bias_after_scale": False}),
    ("clip", paddle.clip, IMAGE, {"min": -0.5}),
    ("sum", paddle.sum, IMAGE, {"axis": [1, -1], "keepdim": True}),
    ("mean", paddle.mean, IMAGE, {}),
    ("reshape", paddle.reshape, IMAGE, {"shape": [-1, 0, 3]}),
    ("transpose", paddle.transpose, IMAGE, {"perm": [2, 0, 3, 1]}),
    ("expand", paddle.expand, [(3, 1)], {"shape": [2, -1, 4]}),
    (
        "matmul",
        paddle.matmul,
        [(2, 5, 3), (2, 6, 5)],
        {"transpose_x": True, "transpose_y": True},
    ),
    ("matmul", paddle.matmul, [(5,), (2, 5, 3)], {}),
    ("linear", F.linear, [(2, 3, 5), (5, 4), (4,)], {}),
    ("group_norm", group_norm, [*IMAGE, (6,), (6,)], {"num_groups": 2, "data_format": "NHWC"}),
    ("pad", F.pad, IMAGE, {"pad": [1, 0, 0, 2, 3, 1, 0, 4], "value": 2.0}),
    ("pad", F.pad, IMAGE, {"pad": [1, 2, 3, 0], "mode": "reflect"}),
    ("pad", F.pad, IMAGE, {"pad": [1, 2, 3, 0], "mode": "circular", "data_format": "NHWC"}),
    ("interpolate", F.interpolate, IMAGE, {"size": [7, 4], "data_format": "NHWC"}),
    ("interpolate", F.interpolate, IMAGE, {"scale_factor": [1.5, 0.75], "mode": "bilinear"}),
    ("interpolate", F.interpolate, IMAGE, {"size": [8, 4], "mode": "bilinear", "align_mode": 1}),
    (
        "interpolate",
        F.interpolate,
        IMAGE,
        {"size": [8, 4], "mode": "bilinear", "align_corners": True},
    ),
    ("conv2d_transpose", F.conv2d_transpose, TRANSPOSED, {"stride": 2, "padding": "SAME"}),
    ("conv2d_transpose", F.conv2d_transpose, TRANSPOSED, {"stride": 2, "output_size": [12, 13]}),
    ("conv2d_transpose", F.conv2d_transpose, TRANSPOSED, {"padding": [1, 0, 2, 1], "groups": 2}),
]


@pytest.mark.parametrize(("op", "function", "shapes", "attrs"), CASES)
def test_outputs_and_gradients_agree(client, op, function, shapes, attrs):
    inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    tensors = [paddle.to_tensor(x, stop_gradient=False) for x in inputs]
    y = function(*tensors, **attrs)
    dy = random(*y.shape, seed=9)
    theirs = [y, *paddle.grad(y, tensors, paddle.to_tensor(dy))]
    ours = client.run(op, inputs, attrs, output_grads=[dy])
    for got, want in zip([ours.outputs[0], *ours.grads], theirs, strict=True):
        assert_allclose(got, want.numpy(), rtol=1e-5, atol=1e-5, strict=True)


def test_differs_in_interpolating_to_one_cell(client):
    x, attrs = np.float32([[[[1, 2, 3]]]]), {"size": [1, 1], "mode": "bilinear"}
    assert client.run("interpolate", [x], attrs).outputs[0].item() == 2
    assert F.interpolate(paddle.to_tensor(x), **attrs).item() == 1


def test_differs_in_the_mean_of_no_losses(client):
    inputs = [random(2, 3), np.array([-100, -100])]
    assert np.isnan(client.run("softmax_cross_entropy", inputs, {"reduction": "mean"}).outputs[0])
    assert F.cross_entropy(*map(paddle.to_tensor, inputs)).item() == 0


def test_differs_in_the_gradient_of_group_norm_without_a_scale(client):
    # Adding a constant to x changes nothing, so the right gradient sums to 0.
    x, dy = random(1, 4, 5), random(1, 4, 5, seed=1) + 1
    assert (
        abs(client.run("group_norm", [x], {"groups": 1}, output_grads=[dy]).grads[0].sum()) < 1e-4
    )
    theirs = paddle.to_tensor(x, stop_gradient=False)
    assert abs(paddle.grad(F.group_norm(theirs, 1), theirs, paddle.to_tensor(dy))[0].sum()) > 1
