import array
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from support import fails, random, resident_bytes, wait_until

FLOATS = [np.float64, np.float32, np.float16, opwire.bfloat16]
ARRANGEMENTS = {
    "fortran": np.asfortranarray,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2, 1::3],
    "reversed": lambda x: x[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian fortran": lambda x: np.asfortranarray(x.astype(">f8")),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": lambda x: np.ndarray(x.shape, x.dtype, b"." + x.tobytes(), offset=1),
}


@pytest.mark.parametrize(
    "dtype", [*FLOATS, np.int8, np.int16, np.int32, np.int64, np.uint8, np.bool_]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1201, 1001)])
def test_tensors_come_back_as_they_went(client, dtype, shape):
    x = np.asarray(np.random.default_rng(0).integers(0, 200, shape)).astype(dtype)
    held = client.put(x)
    assert (held.shape, held.dtype) == (shape, x.dtype)
    fetched = held.numpy()
    assert_array_equal(fetched, x, strict=True)
    assert fetched.flags.writeable


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_op_returns_outputs_and_gradients(client, dtype):
    x, dy = random(3, 5, dtype=dtype), random(3, 5, dtype=dtype, seed=1)
    result = client.run("relu", [x], output_grads=[dy])
    assert_array_equal(result.outputs[0], np.where(x > 0, x, 0 * x), strict=True)
    assert_array_equal(result.grads[0], np.where(x > 0, dy, 0 * dy), strict=True)
    assert result.device == "cpu"
    assert result.kernels
    assert result.timing.compute > 0


def test_wrt_chooses_the_gradients(client):
    x, w, dy = random(2, 3, 4, 4), random(5, 3, 1, 1, seed=1), random(2, 5, 4, 4, seed=2)
    dx, dw = client.run("conv2d", [x, w], output_grads=[dy], wrt=[1]).grads
    assert dx is None
    assert_allclose(dw[:, :, 0, 0], np.einsum("nchw,nkhw->kc", x, dy), atol=1e-4)
    assert client.run("conv2d", [x, w]).grads == []


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("side", [6, 700])
def test_any_strides_and_byte_order(client, arrange, side):
    x = arrange(random(side, side + 1))
    assert_array_equal(client.run("relu", [x]).outputs[0], np.maximum(x, 0))


@pytest.mark.parametrize(
    "value", [[[-1.0, 2.0]], -3.0, np.float32(4), array.array("f", [-1, 2]), (1.5, -1.5)]
)
def test_anything_that_numpy_reads(client, value):
    output = client.run("relu", [value]).outputs[0]
    assert (output.shape, output.dtype) == (np.shape(value), np.asarray(value).dtype)
    assert_array_equal(output, np.maximum(value, 0))


def test_a_lone_array_is_one_input_not_its_rows(client):
    x = random(1, 4)
    assert client.run("relu", x, output_grads=x).grads[0].shape == (1, 4)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.ones(2, np.uint32), "uint32"), (np.ones(2, complex), "complex"), ([[1], [1, 2]], "NumPy")],
)
def test_unusable_inputs_are_named(client, value, cause):
    with fails("INVALID_ARGUMENT", f"input 1.*{cause}|{cause}.*input 1"):
        client.run("conv2d", [random(1), value])


@pytest.mark.parametrize(
    "attrs",
    [
        {"kernel_size": np.int64(2), "strides": (2, 2), "ceil_mode": np.True_},
        {"kernel_size": np.array([2, 2], ">i4"), "strides": np.array(2), "ceil_mode": True},
        {"ksize": [np.uint8(2), 2], "stride": 2, "paddings": ((0, 0), (0, 0), (0, 1), (0, 1))},
        {"ksize": 2, "stride": 2, "paddings": np.array([[0, 0], [0, 0], [0, 1], [0, 1]])},
        {"ksize": 2, "stride": 2, "paddings": np.str_("same")},
    ],
)
def test_attribute_values_in_numpy_and_python_forms(client, attrs):
    x = np.arange(9.0).reshape(1, 1, 3, 3)
    assert client.run("pool2d", [x], attrs).outputs[0].tolist() == [[[[4, 5], [7, 8]]]]


@pytest.mark.parametrize("value", [None, {"a": 1}, ["x"], [True], [1, [2]], 1 << 70, b"\x02"])
def test_unusable_attribute_values_are_named(client, value):
    with fails("INVALID_ARGUMENT", "attribute 'axis'"):
        client.run("softmax", [random(2)], {"axis": value})


def test_a_refused_call_leaves_the_session_working(client):
    held = client.put(random(4))
    with fails("INVALID_ARGUMENT", "relu"):
        client.run("rellu", [random(1 << 19)])
    assert_array_equal(held.numpy(), random(4))


def test_errors_survive_pickling(client):
    error = client.submit("nothing", [random(1)]).exception()
    again = pickle.loads(pickle.dumps(error))
    assert (again.code, str(again)) == (error.code, str(error))


def test_kept_results_feed_later_calls_without_travelling(server, client):
    x = random(64, 64)
    sent = server.metric("opwire_tensor_bytes_total", direction="sent")
    kept = client.run("relu", [x], output_grads=[client.put(x)], keep=True)
    again = client.run("relu6", [kept.grads[0]], keep=True).outputs[0]
    assert server.metric("opwire_tensor_bytes_total", direction="sent") == sent
    assert_array_equal(np.asarray(again), x.clip(0, 6))


def test_many_tensors_in_one_request(client):
    arrays = [random(size, seed=size) for size in (0, 1, 300_000, 7, 0, 600_001, *range(200))]
    for fetched, expected in zip(client.fetch(client.put_many(arrays)), arrays, strict=True):
        assert_array_equal(fetched, expected)
    assert client.fetch(client.put_many([])) == []


def test_uploads_mix_with_resident_inputs(client):
    x, w = random(4, 8, 128, 128), np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1)
    result = client.run("conv2d", [x, client.put(w)], output_grads=[2 * x], wrt=[0])
    assert_allclose(result.outputs[0], x, atol=1e-5)
    assert_allclose(result.grads[0], 2 * x, atol=1e-5)


def test_a_tensor_is_freed_when_collected(server, client):
    wait_until(lambda: resident_bytes(server) == 0)
    held = client.put(random(1000))
    assert resident_bytes(server) >= 4000
    del held
    wait_until(lambda: resident_bytes(server) == 0)


def test_free_comes_after_the_calls_submitted_before_it(client):
    held = client.put(random(8))
    futures = [client.submit("relu", [held]) for _ in range(50)]
    held.free()
    assert_array_equal(futures[-1].result().outputs[0], np.maximum(random(8), 0))
    assert not held.alive
    with fails("NOT_FOUND", "freed"):
        held.numpy()


def test_a_tensor_is_bound_to_its_client(server, client):
    held = client.put(random(2))
    with opwire.Client(server.address) as other:
        same_id = other.put(random(2, seed=1))
        with fails("INVALID_ARGUMENT", "another Client"):
            other.run("relu", [held, same_id])
    with pytest.raises(TypeError, match="copied"):
        copy.copy(held)


@pytest.mark.parametrize(("size", "calls"), [(8, 3000), (50_000, 200), (400_000, 12)])
def test_submit_past_the_caps_while_the_array_changes(client, size, calls):
    x = np.zeros(size, np.float32)
    futures = []
    for number in range(calls):
        x[:] = number
        futures.append(client.submit("relu", [x]))
    for number, future in enumerate(futures):
        assert (future.result().outputs[0] == number).all()


def test_threads_share_a_client(client):
    def work(number):
        x = np.full(400_000 if number % 20 == 0 else 5, float(number), np.float32)
        return (client.run("relu", [client.put(x)]).outputs[0] == number).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))


def test_validate_needs_no_elements(client):
    huge = opwire.TensorSpec((1000, 3, 1000, 1000), np.float16)
    result = client.validate("max_pool2d_with_index", [huge], {"kernel_size": 2, "strides": 2})
    shape = (1000, 3, 500, 500)
    assert result.outputs == [(shape, np.float16), (shape, np.int32)]


def test_describe(client):
    server = client.describe()
    assert server.version == opwire.__version__
    assert "conv2d" in [op.name for op in server.ops]
    assert server.devices[0].name == "cpu"
