"""One client of the soak: random calls on random shapes, each checked against NumPy."""

import time
from collections import deque
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwire

Array = NDArray[Any]


class Case(NamedTuple):
    op: str
    inputs: list[Array]
    attrs: dict[str, Any]
    expected: Array | None  # None if it must be refused


def random_case(random: np.random.Generator, numbers: Array) -> Case:
    """Small whole numbers keep every answer exact."""

    def array(*shape: int) -> Array:
        start = random.integers(1000)
        return numbers[start : start + np.prod(shape)].reshape(shape)

    n, c, h, w = (int(size) for size in random.integers(1, 9, 4))
    kind = random.random()
    if kind < 0.002:
        x = array(int(random.integers(1, len(numbers) - 1000)))
        return Case("relu", [x], {}, np.maximum(x, 0))
    x = array(n, c, h, 2 * w)
    if kind < 0.03:
        k = array(int(random.integers(1, 9)), c, 1, 1)
        return Case("conv2d", [x, k], {}, np.einsum("nchw,oc->nohw", x, k[:, :, 0, 0]))
    if kind < 0.05:
        return Case("softmax", [x], {"axis": 9}, None)
    if kind < 0.25:
        attrs = {"kernel_size": [1, 2], "strides": [1, 2]}
        return Case("pool2d", [x], attrs, np.maximum(x[..., ::2], x[..., 1::2]))
    if kind < 0.5:
        y = array(c, 1, 1)
        return Case("add", [x, y], {}, x + y)
    return Case("relu", [x], {}, np.maximum(x, 0))


def is_right(case: Case, call: Future[opwire.Result]) -> bool:
    try:
        output = call.result().outputs[0]
    except CancelledError:
        return True
    except opwire.Error as error:
        refused = "INVALID_ARGUMENT" if case.expected is None else "RESOURCE_EXHAUSTED"
        return error.code.name in (refused, "DEADLINE_EXCEEDED")
    if isinstance(output, opwire.Tensor):
        output = output.numpy()
    return case.expected is not None and np.array_equal(output, case.expected)


def call_at_random(address: str, seed: int, wrong: Any, seconds: float) -> None:
    """Counts wrong answers in `wrong.value`."""
    random = np.random.default_rng(seed)
    numbers = random.integers(-8, 9, 1 << 21).astype(np.float32)
    pending: deque[tuple[Case, Future[opwire.Result]]] = deque()
    end = time.monotonic() + seconds
    with opwire.Client(address) as client:
        while time.monotonic() < end:
            case, twist = random_case(random, numbers), random.random()
            inputs = client.put_many(case.inputs) if twist < 0.02 else case.inputs
            timeout = 0.001 if 0.1 < twist < 0.15 else None
            call = client.submit(case.op, inputs, case.attrs, keep=twist < 0.04, timeout=timeout)
            if twist > 0.95:
                call.cancel()
            pending.append((case, call))
            if len(pending) > 64 and not is_right(*pending.popleft()):
                wrong.value += 1
