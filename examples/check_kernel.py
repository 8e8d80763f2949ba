"""Checks a kernel of your own, output and gradients, against an opwire server.

    ./dev exec python examples/check_kernel.py [--address HOST:PORT]

The kernel here is a depthwise convolution in NumPy. Put yours in its place, and give `check` the op
and attributes that it is meant to match.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwire
from local_server import LocalServer

Array = NDArray[Any]
# From the inputs and the output's gradient to the output, followed by the inputs' gradients.
Kernel = Callable[[Sequence[Array], Array], Sequence[Array]]

# The largest error allowed in f32, as a share of the largest exact value.
TOLERANCE = 5e-5


def depthwise_conv2d(inputs: Sequence[Array], dy: Array) -> Sequence[Array]:
    """x is [N, C, H, W] and the filter [C, 1, kh, kw], with stride 1 and no padding."""
    x, w = inputs
    height, width = x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
    y = np.zeros((*x.shape[:2], height, width), x.dtype)
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    for i, j in itertools.product(range(w.shape[2]), range(w.shape[3])):
        window = np.s_[:, :, i : i + height, j : j + width]
        tap = w[:, 0, i, j, None, None]
        y += x[window] * tap
        dx[window] += dy * tap
        dw[:, 0, i, j] = (x[window] * dy).sum(axis=(0, 2, 3))
    return y, dx, dw


def check(
    client: opwire.Client,
    kernel: Kernel,
    op: str,
    shapes: Sequence[tuple[int, ...]],
    attrs: dict[str, Any],
) -> bool:
    """Runs `kernel` in f32 and the server in f64, on the same random numbers, and compares them."""
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal(shape, np.float32) for shape in shapes]
    dy = generator.standard_normal(client.validate(op, inputs, attrs).outputs[0].shape, np.float32)
    wide = [array.astype(np.float64) for array in inputs]
    exact = client.run(op, wide, attrs, output_grads=[dy.astype(np.float64)])

    expected = {"output": exact.outputs[0]}
    expected |= {f"gradient {i}": grad for i, grad in enumerate(exact.grads) if grad is not None}
    verdicts = []
    for (name, want), got in zip(expected.items(), kernel(inputs, dy), strict=True):
        error = abs(got - want).max() / abs(want).max() if got.shape == want.shape else np.inf
        verdicts.append(error <= TOLERANCE)
        print(f"{op} {list(shapes)} {name}: error {error:.1e} {'ok' if verdicts[-1] else 'WRONG'}")
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks a NumPy kernel against an opwire server.")
    parser.add_argument("--address", help="a running server; by default, one is started")
    address = parser.parse_args().address
    cases = [[(2, 8, 16, 16), (8, 1, 3, 3)], [(1, 3, 7, 31), (3, 1, 7, 2)]]
    with contextlib.ExitStack() as stack:
        address = address or stack.enter_context(LocalServer()).address
        client = stack.enter_context(opwire.Client(address))
        verdicts = [
            check(client, depthwise_conv2d, "depthwise_conv2d", [x, w], {"groups": x[1]})
            for x, w in cases
        ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
