"""The benchmark's ops in PyTorch. Tensors are indexed channel first, whatever their layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

_WITHOUT_ATTRIBUTES: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "gelu": functional.gelu,
    "hard_swish": functional.hardswish,
    "matmul": torch.matmul,
    "multiply": torch.mul,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def configure_torch(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # As in opwire by default.


def finish(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize()


def evaluate(
    op: str,
    attrs: Mapping[str, Any],
    inputs: Sequence[torch.Tensor],
    output_grad: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The outputs, then the gradients if there is an `output_grad`."""
    if output_grad is None:
        return forward(op, attrs, inputs)
    count = 3 if op == "batch_norm" else len(inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:count]]
    outputs = forward(op, attrs, [*leaves, *inputs[count:]])
    grads = torch.autograd.grad(outputs[0], leaves, output_grad)
    return [*(output.detach() for output in outputs), *grads]


def forward(
    op: str, attrs: Mapping[str, Any], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    x = inputs[0]
    if op in _WITHOUT_ATTRIBUTES:
        return [_WITHOUT_ATTRIBUTES[op](*inputs)]
    if op == "softmax":
        return [torch.softmax(x, attrs.get("axis", -1))]
    if op == "batch_norm":
        _, scale, bias, mean, variance = inputs
        training = not attrs.get("is_test", True)
        return [functional.batch_norm(x, mean, variance, scale, bias, training)]
    window = {"stride": attrs.get("strides", 1), "padding": attrs.get("paddings", 0)}
    if "conv" in op:
        convolve = getattr(functional, f"conv{x.dim() - 2}d")
        dilation, groups = attrs.get("dilations", 1), attrs.get("groups", 1)
        return [convolve(*inputs, **window, dilation=dilation, groups=groups)]
    if "pool" in op:
        return _pool(x, attrs, window, indices=op.startswith("max_"))
    raise SystemExit(f"bench/torch_ops.py has no PyTorch equivalent of {op}")


def _pool(
    x: torch.Tensor, attrs: Mapping[str, Any], window: dict[str, Any], *, indices: bool
) -> list[torch.Tensor]:
    kind = attrs.get("pooling_type", "max")
    name = f"{kind}_pool{x.dim() - 2}d"
    options: dict[str, Any] = {"return_indices": True} if indices else {}
    if attrs.get("global_pooling"):
        name, size = f"adaptive_{name}", 1
    elif attrs.get("adaptive"):
        name, size = f"adaptive_{name}", attrs["kernel_size"]
    else:
        size = attrs["kernel_size"]
        options |= window | {"ceil_mode": attrs.get("ceil_mode", False)}
        if kind == "avg":
            options["count_include_pad"] = not attrs.get("exclusive", True)
        else:
            options["dilation"] = attrs.get("dilations", 1)
    result = getattr(functional, name)(x, size, **options)
    return list(result) if indices else [result]
