"""Prints the launches and bytes of a GPU's plans, which stand in for time where there is no GPU."""

import json
from pathlib import Path

from graphs import GraphCase, make_op_case, plan_cases

GPU_BATCH_FACTOR = 8
MAX_STEP_SHARE = 0.75


def has_layout(op: str) -> bool:
    return any(family in op for family in ("conv", "pool", "batch_norm"))


def get_traffic_limit(op: str) -> float | None:
    """The most that an op may move, as a multiple of one pass over its operands."""
    if "conv" in op or op == "matmul":
        return None
    return 2.0 if op == "batch_norm" else 1.6


def load_resident_cases(workloads: Path, dtype: str) -> dict[str, GraphCase]:
    cases = {}
    for entry in json.loads(workloads.read_text())["resident"]:
        (batch, *sizes), *rest = entry["inputs"]
        shapes = [[batch * GPU_BATCH_FACTOR, *sizes], *rest]
        for layout in ("first", "last") if has_layout(entry["op"]) else ("",):
            name = f"{entry['name']} {layout}".strip()
            cases[name] = make_op_case(entry["op"], shapes, entry["attrs"], dtype, layout)
    return cases


def load_training_cases() -> dict[str, GraphCase]:
    from networks import NETWORKS, make_network, make_training_case

    return {name: make_training_case(make_network(name), "bf16") for name in NETWORKS}


def print_plans(workloads: Path) -> bool:
    """Returns whether every plan is within its limit."""
    verdicts = []

    def judge(ratio: float, limit: float | None) -> str:
        if limit is None:
            return f"{ratio:10.2f}"
        verdicts.append(ratio <= limit)
        return f"{ratio:10.2f}  at most {limit}: {'met' if verdicts[-1] else 'MISSED'}"

    for dtype in ("f32", "bf16"):
        print(f"\nResident ops with gradients, {dtype}, at {GPU_BATCH_FACTOR}× the batch")
        print(f"  {'case':<28}{'launches':>9}{'MB':>10}{'× floor':>10}")
        cases = load_resident_cases(workloads, dtype)
        for (name, case), plan in zip(cases.items(), plan_cases([*cases.values()]), strict=True):
            limit = get_traffic_limit(case.nodes[0]["op"])
            verdict = judge(plan["bytes"] / plan["floor_bytes"], limit)
            print(f"  {name:<28}{plan['launches']:9}{plan['bytes'] / 1e6:10.1f}{verdict}")

    print("\nTraining steps, bf16")
    print(f"  {'case':<16}{'launches':>9}{'MB':>10}{'op by op':>12}{'MB':>10}{'share':>10}")
    cases = load_training_cases()
    for name, plan in zip(cases, plan_cases([*cases.values()]), strict=True):
        verdict = judge(plan["bytes"] / plan["op_by_op_bytes"], MAX_STEP_SHARE)
        print(
            f"  {name:<16}{plan['launches']:9}{plan['bytes'] / 1e6:10.0f}"
            f"{plan['op_by_op_launches']:12}{plan['op_by_op_bytes'] / 1e6:10.0f}{verdict}"
        )
    return all(verdicts)
