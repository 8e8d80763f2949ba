"""What a GPU would launch and move, and what the real NVRTC makes of those kernels."""

import os
import subprocess
from pathlib import Path

import pytest

from gpu_plans import MAX_STEP_SHARE, get_traffic_limit, load_resident_cases, load_training_cases
from graphs import GraphCase, make_op_case, plan_cases
from support import ROOT

NVRTC_REPORT = Path(os.environ.get("OPWIRE_SERVER", "opwire")).with_name("opwire-nvrtc-report")


def load_benchmark_cases():
    workloads = ROOT / "bench/workloads.json"
    return [
        case for dtype in ("f32", "bf16") for case in load_resident_cases(workloads, dtype).values()
    ]


def list_large_steps(case, tensor_bytes):
    """The kernels that move at least one tensor of that size, and how many each moves."""
    [plan] = plan_cases([case])
    counts = [(step["kernel"], int(step["bytes"] // tensor_bytes)) for step in plan["steps"]]
    return [(kernel.removeprefix("generated:"), count) for kernel, count in counts if count]


def without_gradients(case):
    for entry in case.inputs:
        entry["has_gradient"] = False
    return case


def test_memory_bound_ops_stay_near_one_pass():
    cases = load_benchmark_cases()
    for case, plan in zip(cases, plan_cases(cases), strict=True):
        if limit := get_traffic_limit(case.nodes[0]["op"]):
            assert plan["bytes"] <= limit * plan["floor_bytes"], case
        assert not any("general" in step["kernel"] for step in plan["steps"]), case


def test_training_steps_move_less_than_op_by_op():
    pytest.importorskip("torchvision")
    for plan in plan_cases(list(load_training_cases().values())):
        assert plan["bytes"] <= MAX_STEP_SHARE * plan["op_by_op_bytes"]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_batch_norm_with_a_residual_and_relu_reads_its_input_twice_each_way(dtype, data_format):
    case, shape = GraphCase(), [48, 48, 48, 48]
    x, residual = (case.add_input(name, shape, dtype, has_gradient=True) for name in "xr")
    parameters = [case.add_input(f"p{i}", [48], dtype, has_gradient=i < 2) for i in range(4)]
    attrs = {"is_test": False, "data_format": data_format}
    [y] = case.add_node("batch_norm", [x, *parameters], attrs)
    [y] = case.add_node("relu", case.add_node("add", [y, residual]))
    # A product keeps the forward kernels apart from the backward ones, as the next layer would.
    case.outputs = case.add_node(
        "matmul", [y, case.add_input("w", [48], dtype, has_gradient=False)]
    )
    steps = list_large_steps(case, 48**4 * (4 if dtype == "f32" else 2))
    assert steps == [
        ("reduce", 1),  # x
        ("map", 3),  # x, the residual, y
        *[("cublas", 1)] * 2,
        ("reduce", 4),  # x, y, dy, the residual's gradient
        ("map", 3),  # x, the residual's gradient, dx
    ]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("length", [77, 1024, 5000])
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "layer_norm", "softmax_cross_entropy"])
def test_a_row_op_is_one_kernel_with_or_without_its_gradient(op, length, dtype):
    shapes = [[8192, length], *[[length]] * 2 * (op == "layer_norm")]
    case = make_op_case(op, shapes, {}, dtype)
    is_loss = op == "softmax_cross_entropy"
    if is_loss:
        case.nodes[0]["inputs"].append(case.add_input("labels", [8192], "i64", has_gradient=False))
    tensor_bytes = 8192 * length * (4 if dtype == "f32" else 2)
    [plan] = plan_cases([case])
    row = max(plan["steps"], key=lambda step: step["bytes"])
    assert row["kernel"] == "generated:row"
    assert row["bytes"] >= (2 if is_loss else 4) * tensor_bytes
    # Others only check the labels, or add up the partial gradients of layer norm's parameters.
    assert plan["launches"] <= {"softmax_cross_entropy": 2, "layer_norm": 3}.get(op, 1)
    assert list_large_steps(without_gradients(case), tensor_bytes) == [("row", 2 - is_loss)]


def test_a_bias_and_a_relu_join_the_library_call():
    for op, shapes in [
        ("linear", [[64, 32], [32, 16], [16]]),
        ("conv2d", [[2, 8, 9, 9], [8, 8, 3, 3], [8]]),
    ]:
        case = without_gradients(make_op_case(op, shapes, {}, "bf16"))
        case.outputs = case.add_node("relu", case.outputs)
        assert plan_cases([case])[0]["launches"] == 1


@pytest.mark.parametrize(("op", "limit"), [("sgd", 4), ("adamw", 8)])
def test_an_optimiser_step_over_hundreds_of_tensors_is_a_few_launches(op, limit):
    case = GraphCase()
    rate = case.add_input("rate", [], "f32", has_gradient=False)
    for index in range(300):
        param, grad, *state = (
            case.add_input(f"{name}{index}", [index + 2, 1000 + index], "f32", has_gradient=False)
            for name in ("param", "grad", "first", "second")[: 3 if op == "sgd" else 4]
        )
        if op == "adamw":
            state.append(case.add_input(f"step{index}", [], "i64", has_gradient=False))
        attrs = {"momentum": 0.9} if op == "sgd" else {}
        case.outputs += case.add_node(op, [param, grad, rate, *state], attrs, 1 + len(state))
    assert plan_cases([case])[0]["launches"] <= limit


@pytest.mark.skipif(not NVRTC_REPORT.exists(), reason="needs the CUDA toolkit")
def test_no_benchmark_kernel_spills_and_dense_operands_load_16_bytes(tmp_path):
    pytest.importorskip("torchvision")
    plan_cases([*load_benchmark_cases(), *load_training_cases().values()], tmp_path)
    report = subprocess.check_output([NVRTC_REPORT, tmp_path, "90"], text=True)
    assert len(report.splitlines()) > 100
    for line in report.splitlines():
        name, _, _, spilled_bytes, wide_load_count, _ = line.split()
        assert spilled_bytes == "0", line
        if name.startswith(("opwire_map", "opwire_reduce", "opwire_row")):
            assert wide_load_count != "0", line
