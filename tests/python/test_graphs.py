import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from support import fails, random, resident_bytes, wait_until

A, B, DY, DZ = (random(3, 4, dtype=np.float64, seed=seed) for seed in range(4))
SIGMOID = 1 / (1 + np.exp(-A * B))
Z = np.maximum(A, 0)
PRODUCT_GRAD = DY * SIGMOID * (1 - SIGMOID)


@pytest.fixture(params=["inline", "defined"])
def graph(request, client):
    """y = sigmoid(a b) and z = relu(a)."""
    built = opwire.Graph()
    a, b = built.input("a"), built.input("b")
    built.output(built.op("sigmoid", [built.op("multiply", [a, b])], name="y"))
    built.output(built.op("relu", [a], name="z"))
    return client.define(built) if request.param == "defined" else built


def test_inputs_and_results_go_by_name_or_position(client, graph):
    for inputs in ([A, B], {"b": client.put(B), "a": A}):
        outputs = client.run(graph, inputs).outputs
        assert_allclose(outputs["y"], SIGMOID)
        assert_array_equal(outputs["z"], Z)
        assert outputs[1] is outputs["z"]


def test_gradients_sum_over_outputs(client, graph):
    for output_grads in ([DY, DZ], {"z": DZ, "y": DY}):
        grads = client.run(graph, [A, B], output_grads=output_grads).grads
        assert_allclose(grads["a"], PRODUCT_GRAD * B + DZ * (A > 0))
        assert_allclose(grads["b"], PRODUCT_GRAD * A)


def test_gradient_of_a_later_output_alone(client, graph):
    for output_grads in ([None, DZ], {"z": DZ}):
        grads = client.run(graph, [A, B], output_grads=output_grads, wrt=["a"]).grads
        assert_array_equal(grads["a"], DZ * (A > 0))
        assert grads["b"] is None


def test_some_results_stay_and_others_travel(client, graph):
    result = client.run(graph, [A, B], output_grads=[DY], keep=True, send=["z"], send_grads=["b"])
    kinds = [type(value) for value in (*result.outputs, *result.grads)]
    assert kinds == [opwire.Tensor, np.ndarray, opwire.Tensor, np.ndarray]
    assert_allclose(result.grads["b"], PRODUCT_GRAD * A)
    assert_allclose(result.grads["a"].numpy(), PRODUCT_GRAD * B)


def test_forward_then_backward(client, graph):
    forward = client.run(graph, [A, B], save=True)
    assert_allclose(forward.outputs["y"], SIGMOID)
    assert_allclose(forward.backward([DY]).grads["b"], PRODUCT_GRAD * A)
    grads = forward.submit_backward({"y": 2 * DY}, keep=True, send_grads=["b"]).result().grads
    assert_allclose(grads["a"].numpy(), 2 * PRODUCT_GRAD * B)
    assert isinstance(grads["b"], np.ndarray)


def test_backward_through_several_outputs(client, graph):
    forward = client.run(graph, [A, B], save=["z", "y"], wrt=["a"])
    for output_grads in ([DZ, DY], {"y": DY, "z": DZ}):
        assert_allclose(forward.backward(output_grads).grads["a"], PRODUCT_GRAD * B + DZ * (A > 0))
    with fails("INVALID_ARGUMENT", "saved outputs"):
        forward.backward({"y": DY})


def test_a_saved_op_with_large_tensors_is_freed(server, client):
    x = random(700, 1000)
    forward = client.run("relu", [x], save=True)
    assert_array_equal(forward.backward([x]).grads[0], np.maximum(x, 0))
    assert resident_bytes(server) > 0
    forward.free()
    wait_until(lambda: resident_bytes(server) == 0)
    with fails("NOT_FOUND", "freed"):
        forward.backward([x])


def test_backward_needs_save(client):
    with fails("INVALID_ARGUMENT", "save=True"):
        client.run("relu", [A]).backward([DY])


def test_wrong_names_are_reported(client, graph):
    with fails("INVALID_ARGUMENT", r"missing: \['b'\]"):
        client.run(graph, {"a": A})
    with fails("INVALID_ARGUMENT", "no input is named 'c'"):
        client.run(graph, [A, B], output_grads=[DY], wrt=["c"])
    with pytest.raises(KeyError, match="'y', 'z'"):
        client.run(graph, [A, B]).outputs["x"]


def test_an_error_names_its_node(client):
    graph = opwire.Graph()
    graph.output(graph.op("softmax", [graph.input("x")], {"axis": 7}, name="scores"))
    with fails("INVALID_ARGUMENT", "scores"):
        client.run(graph, [A])


def test_a_node_with_several_outputs(client):
    graph = opwire.Graph()
    x = graph.input("x")
    graph.output(*graph.node("max_pool1d_with_index", [x], {"ksize": 4}, outputs=["top", "at"]))
    assert_array_equal(client.run(graph, [A[None]]).outputs["at"].ravel(), A.argmax(axis=1))
    assert client.validate(graph, {"x": A[None]}).outputs["top"].shape == (1, 3, 1)


def test_attributes_may_be_parameters_of_each_call(client):
    graph = opwire.Graph()
    scaled = graph.op("scale", [graph.input("x")], {"scale": opwire.Parameter(0)})
    graph.output(graph.op("reshape", [scaled], {"shape": opwire.Parameter(1)}))
    for scale, shape in ((0.5, [-1]), (2.0, [2, -1])):
        y = client.run(graph, [A], parameters=[scale, shape]).outputs[0]
        assert_array_equal(y, (A * scale).reshape(shape))
    with fails("INVALID_ARGUMENT", "parameter 1 is None"):
        client.run(graph, [A], parameters=[1.0, None])


def test_a_donated_tensor_is_freed_only_if_its_call_succeeds(client):
    held = client.put(A)
    with fails("INVALID_ARGUMENT", "axis"):
        client.run("softmax", [held], {"axis": 7}, donate=[0])
    assert held.alive
    assert_array_equal(client.run("negate", [held], donate=[0]).outputs[0], -A)
    assert not held.alive
