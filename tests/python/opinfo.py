"""Runs entries of PyTorch's OpInfo database on the device, and compares them with the CPU."""

import collections
import dataclasses
import itertools
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import opwire.torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "i64": torch.int64, "bool": torch.bool}
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3}
SAMPLE_COUNT = 12
EXPECTED_PATH = Path(__file__).with_name("opinfo_expected.txt")

# Their values are random or uninitialised, so only their shapes and types are compared.
UNSPECIFIED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("rand_like", "randn", "randn_like", "randint", "randint_like", "normal", "uniform"),
    *("bernoulli", "multinomial", "cauchy", "exponential", "geometric", "log_normal"),
    *("resize_", "resize_as_", "pca_lowrank", "svd_lowrank"),
    *("nn.functional." + name for name in ("dropout", "dropout2d", "dropout3d", "rrelu")),
    *("nn.functional." + name for name in ("alpha_dropout", "feature_alpha_dropout")),
    *("nn.functional." + name for name in ("fractional_max_pool2d", "fractional_max_pool3d")),
}

# Which of several equal elements they choose is unspecified.
ORDERINGS = ("sort", "msort", "topk", "kthvalue")
NORMS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit")

ENTRIES = {entry.full_name: entry for entry in op_db}


def move(value, device, widens):
    """Keeps a tensor's strides and its storage's other elements."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.to(device)
    source = value.detach().resolve_conj()
    count = source.untyped_storage().nbytes() // source.itemsize
    dtype = torch.float64 if widens and source.is_floating_point() else source.dtype
    storage = source.as_strided([count], [1], 0).to(device, dtype, copy=True)
    view = storage.as_strided(source.shape, source.stride(), source.storage_offset()).detach()
    return view.requires_grad_(value.requires_grad)


def run_sample(entry, sample, device, widens=False):
    """Returns the outputs, the inputs afterwards, and the gradients."""
    operands = (sample.input, sample.args, sample.kwargs)
    x, args, kwargs = operands = tree_map(lambda each: move(each, device, widens), operands)
    if entry.name == "tensor_split":
        args = sample.args
    if entry.name == "argsort":
        kwargs = kwargs | {"stable": True}
    if getattr(kwargs.get("options"), "acc_policy", None) == "auto":
        # PyTorch would choose a more accurate algorithm for the CPU than for other devices.
        kwargs = kwargs | {"options": dataclasses.replace(kwargs["options"], acc_policy="accurate")}
    outputs = tree_leaves(entry.op(x, *args, **kwargs))
    if entry.name in ORDERINGS and sample.input.unique().numel() < x.numel():
        return [outputs[0].detach().cpu()]
    # Only on the CPU are a norm's statistics 16-bit, or empty at inference.
    is_inference = entry.name in NORMS[1:] and not args[-3]
    if entry.name in NORMS and (sample.input.itemsize == 2 or is_inference):
        del outputs[1:]
    inputs = [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor)]
    roots = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    leaves = [each for each in inputs if each.requires_grad]
    gradients = []
    if roots and leaves:
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(y.shape, generator=generator).bfloat16() for y in roots]
        weights = [weight.to(y.device, y.dtype) for weight, y in zip(weights, roots, strict=True)]
        gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
    results = [*outputs, *inputs, *gradients]
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def assert_close(actual, expected):
    """To within a share of the largest element, or of 1 if that is more."""
    tolerance = 0
    if actual.is_floating_point() or actual.is_complex():
        finite = expected.to_dense().abs().double().nan_to_num(0, 0, 0)
        scale = max(1.0, float(finite.max())) if expected.numel() else 1.0
        tolerance = TOLERANCES.get(actual.dtype, 1e-4) * scale
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance, equal_nan=True, check_dtype=False
    )


def compare(entry, sample, actual, expected):
    assert len(actual) == len(expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or ours == pytest.approx(theirs, nan_ok=True), f"result {index}"
            continue
        assert ours is not None, f"result {index} is missing"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {index}"
        if is_random(entry, sample):
            continue
        try:
            assert_close(ours, theirs)
        except AssertionError as error:
            # The CPU's own rounding may be the larger error.
            try:
                assert_close(ours, run_sample(entry, sample, "cpu", widens=True)[index])
            except Exception:
                raise AssertionError(f"result {index}: {error}") from None


def is_random(entry, sample):
    has_dropout = sample.kwargs.get("dropout_p") or (
        entry.name.endswith("multi_head_attention_forward") and sample.args[9]
    )
    return entry.name in UNSPECIFIED or bool(has_dropout)


def list_dtypes(name):
    supported = ENTRIES[name].supported_dtypes("cpu")
    return [key for key, dtype in DTYPES.items() if dtype in supported]


def check_entry(name, dtype_name):
    """Returns "server", "fallback", "error", "wrong" or "skipped", and a detail."""
    entry, dtype = ENTRIES[name], DTYPES[dtype_name]
    torch.manual_seed(0)
    differentiates = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    samples = list(
        itertools.islice(
            entry.sample_inputs(
                "cpu", dtype, requires_grad=differentiates and dtype.is_floating_point
            ),
            200,
        )
    )
    fallbacks = opwire.torch.get_stats().fallback_ops
    verdict = "skipped", ""
    for sample in samples[:: -(-len(samples) // SAMPLE_COUNT) or 1]:
        try:
            expected = run_sample(entry, sample, "cpu")
        except Exception:
            continue
        try:
            actual = run_sample(entry, sample, "opwire")
        except Exception as error:
            verdict = "error", f"{type(error).__name__}: {error}"
            continue
        try:
            compare(entry, sample, actual, expected)
        except AssertionError as error:
            return "wrong", f"{' '.join(str(error).split())} {sample.summary()}"
        verdict = ("server", "") if verdict[0] == "skipped" else verdict
    used = opwire.torch.get_stats().fallback_ops - fallbacks
    return ("fallback", " ".join(used)) if used and verdict[0] == "server" else verdict


def read_expected():
    rows = (line.split() for line in EXPECTED_PATH.read_text("utf-8").splitlines())
    return {(name, dtype): verdict for name, verdict, *dtypes in rows for dtype in dtypes}


def main():
    """Runs every entry on the server at $OPWIRE_ADDRESS, and writes the expected verdicts."""
    warnings.simplefilter("ignore")
    counts = collections.defaultdict(collections.Counter)
    rows = collections.defaultdict(list)
    for name in sorted(ENTRIES):
        for dtype in list_dtypes(name):
            verdict, detail = check_entry(name, dtype)
            counts[dtype][verdict] += 1
            if verdict != "server":
                rows[name, verdict].append(dtype)
            if verdict in ("error", "wrong"):
                print(name, dtype, verdict, " ".join(detail.split())[:300], flush=True)
    lines = [" ".join([*key, *dtypes]) + "\n" for key, dtypes in rows.items()]
    EXPECTED_PATH.write_text("".join(lines), "utf-8")
    for dtype, verdicts in counts.items():
        print(dtype, dict(verdicts))


if __name__ == "__main__":
    main()
