"""The demo's pipeline, on its photograph but with random weights, so that it needs no network."""

import os
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import demo
import opwire
from support import random

WEIGHTS = {name: 0.5 + abs(random(64, seed=seed)) for seed, name in enumerate(demo.PARAMETERS)}
WEIGHTS["conv1.weight"] = random(64, 3, 7, 7) / 10


def windows(x, size, padding):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding)])
    return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::2, ::2]


def stem_in_numpy(image):
    weight, *statistics = (WEIGHTS[name].astype(float) for name in demo.PARAMETERS)
    scale, bias, mean, variance = (value[:, None, None] for value in statistics)
    x = np.tensordot(weight, windows(image[0], 7, 3), ([1, 2, 3], [0, 3, 4]))
    x = np.maximum((x - mean) / np.sqrt(variance + 1e-5) * scale + bias, 0)
    return windows(x, 3, 1).max(axis=(3, 4))


def test_the_pipeline_runs_on_a_gpus_generated_kernels(start_server):
    build = Path(os.environ["OPWIRE_SERVER"]).parents[1]
    flags = "--gpu-library", build / "lib/libopwire_test_gpu.so"
    server = start_server(*flags, "--kernel-cache-dir", build / "tests/gpu/kernel-cache")
    image = demo.as_batch(demo.load_photograph().resize((160, 160)))
    with opwire.Client(server.address) as gpu_client:
        result = demo.run_stem(gpu_client, image, WEIGHTS)
    assert result.device == "gpu:0"
    assert {"generated:map", "generated:max_pool_grad"} <= set(result.kernels)
    assert_allclose(result.outputs["features"][0], stem_in_numpy(image), atol=1e-4)


def test_the_pipeline_matches_numpy_and_is_drawn(server, client, capsys):
    photograph = demo.load_photograph().resize((64, 64))
    image = demo.as_batch(photograph)
    result = demo.run_stem(client, image, WEIGHTS)
    features, gradient = result.outputs["features"][0], result.grads["image"]
    assert_allclose(features, stem_in_numpy(image), atol=1e-4)

    step = 1e-7 * np.sign(gradient, dtype=float)
    rise = (stem_in_numpy(image + step) - stem_in_numpy(image - step)).sum() / 2
    assert_allclose((gradient * step).sum(), rise, rtol=1e-3)

    picture = np.asarray(demo.draw(photograph, features, gradient[0]))
    assert all(panel[40:-10, 10:-10].std() > 20 for panel in np.array_split(picture, 3, axis=1))

    demo.print_latency(server)
    assert float(capsys.readouterr().out.split()[3]) > 0
