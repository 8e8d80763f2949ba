"""Agreement with real PaddlePaddle, and each deliberate difference. See ./dev install paddle."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support import ROOT

paddle = pytest.importorskip("paddle")
from paddle_ops import run_in_paddle  # noqa: E402

CASES = {c["name"]: c for c in json.loads((ROOT / "tests/data/cases.json").read_text())["cases"]}
DILATED_POOL = CASES.pop("max_dilated")
PADDLE_LOWEST = float(np.finfo(np.float32).min)
NAN, INF = math.nan, math.inf

# Even for f64 tensors, Paddle holds momentum, the dropout rate and one pooling factor in f32.
F32_CONSTANTS = {"batch_norm_training", "dropout_downgrade_in_infer", "adaptive_avg_uneven"}
EMPTY_MAX_WINDOWS = {"pool3d_max"}
EMPTY_AVERAGE_WINDOWS = {"pool1d_avg", "pool2d_avg", "pool2d_avg_ceil", "pool3d_avg_ceil"}


def fill(number, shape):
    i = np.arange(math.prod(shape))
    return (((31 * i * i + 7919 * i + 104729 * number) % 65521 % 257 - 128) / 16).reshape(shape)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_agree(client, name):
    op, attrs = CASES[name]["op"], CASES[name]["attrs"]
    inputs = [fill(number, shape) for number, shape in enumerate(CASES[name]["inputs"])]
    if op == "batch_norm":
        inputs[4] = abs(inputs[4])
    output_grad = fill(8, CASES[name]["output_shape"])

    ours = client.run(op, inputs, attrs, output_grads=[output_grad])
    outputs, grads = run_in_paddle(op, inputs, attrs, output_grad)

    if name in EMPTY_MAX_WINDOWS:
        empty = ours.outputs[0] == -INF
        assert empty.any()
        assert_array_equal(outputs[0] == PADDLE_LOWEST, empty)
        outputs[0][empty] = -INF
    if name in EMPTY_AVERAGE_WINDOWS:
        divided_by_zero = np.isnan(outputs[0])
        assert divided_by_zero.any()
        outputs[0][divided_by_zero] = 0
    tolerance = 1e-6 if name in F32_CONSTANTS else 1e-11
    results = [value for value in (*ours.outputs, *ours.grads) if value is not None]
    for actual, expected in zip(results, outputs + grads, strict=True):
        scale = abs(expected[np.isfinite(expected)]).max()
        assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)


PAIRS = {"kernel_size": [1, 2], "strides": 2}
OVERHANG = {"kernel_size": 1, "strides": 2, "ceil_mode": True}
DIFFERENCES = {
    "relu keeps NaN": ("relu", {}, [NAN, 1], [[NAN, 1]], [[0, 1]]),
    "max keeps NaN wherever it stands": ("pool2d", PAIRS, [NAN, 1], [[NAN]], [[1]]),
    "a NaN has an index": ("max_pool2d_with_index", PAIRS, [5, NAN], [[NAN], [1]], [[5], [0]]),
    "max of -inf": (
        "max_pool2d_with_index",
        PAIRS,
        [-INF, -INF],
        [[-INF], [0]],
        [[PADDLE_LOWEST], [-1]],
    ),
    "ceil mode drops a max window past the end": (
        "pool2d",
        OVERHANG,
        [1, 2, 3, 4, 5, 6],
        [[1, 3, 5]],
        [[1, 3, 5, PADDLE_LOWEST]],
    ),
    "ceil mode drops an average window past the end": (
        "pool2d",
        OVERHANG | {"pooling_type": "avg"},
        [1, 2, 3, 4, 5, 6],
        [[1, 3, 5]],
        [[1, 3, 5, NAN]],
    ),
    "softmax does not clip at exp(-64)": ("softmax", {}, [-INF, 0], [[0, 1]], [[math.exp(-64), 1]]),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_deliberate_differences(client, name):
    op, attrs, row, in_opwire, in_paddle = DIFFERENCES[name]
    x = np.array(row, np.float64).reshape(1, 1, 1, -1)
    ours, (theirs, _) = client.run(op, [x], attrs).outputs, run_in_paddle(op, [x], attrs)
    assert_array_equal([output.ravel() for output in ours], in_opwire)
    assert_allclose([output.ravel() for output in theirs], in_paddle, rtol=1e-9)


def test_only_opwire_dilates_pooling(client):
    op, attrs, x = DILATED_POOL["op"], DILATED_POOL["attrs"], fill(0, DILATED_POOL["inputs"][0])
    assert list(client.run(op, [x], attrs).outputs[0].shape) == DILATED_POOL["output_shape"]
    with pytest.raises(TypeError, match="dilation"):
        paddle.nn.functional.max_pool2d(paddle.to_tensor(x), [3, 2], dilation=2)
