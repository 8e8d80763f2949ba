"""PyTorch's fused optimisers, and the inference paths of its transformer layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opwire.torch._aten.fused import ops
from opwire.torch._aten.table import aten
from opwire.torch._decompositions.table import decomposes

Tensors = Sequence[Tensor]


def _list_common(parameters: Tensors, options: dict[str, Any]) -> tuple[Any, ...]:
    """The learning rate is a tensor, so that a schedule needs no new graph."""
    rate = torch.as_tensor(options["lr"], dtype=torch.float64).to(parameters[0].device).reshape(())
    scaling = options.get("grad_scale"), options.get("found_inf")
    return *scaling, options["maximize"], rate, options["weight_decay"]


@decomposes(aten._fused_sgd_)
def step_sgd(parameters: Tensors, gradients: Tensors, velocities: Tensors, **options: Any) -> None:
    common = _list_common(parameters, options)
    own = [options[name] for name in ("momentum", "dampening", "nesterov", "is_first_step")]
    for index, parameter in enumerate(parameters):
        velocity = velocities[index] if velocities else None
        ops.sgd_step_.default(parameter, gradients[index], *common, velocity, *own)


def _step_adam(is_decoupled: bool, parameters: Tensors, *lists: Tensors, **options: Any) -> None:
    gradients, means, squares, max_squares, steps = lists
    common = _list_common(parameters, options)
    own = options["beta1"], options["beta2"], options["eps"], is_decoupled
    for index, parameter in enumerate(parameters):
        state = means[index], squares[index], max_squares[index] if options["amsgrad"] else None
        ops.adam_step_.default(parameter, gradients[index], *common, *state, steps[index], *own)


decomposes(aten._fused_adam_)(partial(_step_adam, False))
decomposes(aten._fused_adamw_)(partial(_step_adam, True))


@decomposes(aten._fused_adagrad_)
def step_adagrad(parameters: Tensors, *lists: Tensors, **options: Any) -> None:
    common = _list_common(parameters, options)
    for parameter, gradient, *state in zip(parameters, *lists, strict=True):
        ops.adagrad_step_.default(
            parameter, gradient, *common, *state, options["lr_decay"], options["eps"]
        )


# Its one caller then keeps its padded batch, instead of making a nested tensor.
decomposes(aten._nested_tensor_from_mask_left_aligned)(lambda *_: False)

_PADDING_MASK = 1


@decomposes(aten._native_multi_head_attention)
def attend_with_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    head_count: int,
    input_weight: Tensor,
    input_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), input_weight.chunk(3), input_bias.chunk(3), strict=True)
    query, key, value = (
        functional.linear(*each).unflatten(-1, (head_count, -1)).transpose(1, 2)
        for each in projections
    )
    if mask is not None:
        mask = ~(mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()
    weights = None
    if needs_weights:
        scores = query @ key.mT * (width // head_count) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if averages_weights else weights
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
    return functional.linear(mixed.transpose(1, 2).flatten(2), output_weight, output_bias), weights


@decomposes(aten._transformer_encoder_layer_fwd)
def run_encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (uses_gelu, is_norm_first, epsilon), norms = args[:6], args[6:9], args[9:13]
    feed_forward, (mask, mask_type) = args[13:17], (*args[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return attend_with_heads(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(x: Tensor) -> Tensor:
        activate = functional.gelu if uses_gelu else functional.relu
        return functional.linear(
            activate(functional.linear(x, *feed_forward[:2])), *feed_forward[2:]
        )

    for block, (scale, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        normalize = partial(
            functional.layer_norm,
            normalized_shape=x.shape[-1:],
            weight=scale,
            bias=bias,
            eps=epsilon,
        )
        x = x + block(normalize(x)) if is_norm_first else normalize(x + block(x))
    return x
