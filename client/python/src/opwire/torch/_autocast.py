"""Which ops `torch.autocast("opwire")` runs in which type. The lists follow those for CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opwire.torch import _backend
from opwire.torch._aten.table import aten
from opwire.torch._fallback import list_tensors
from opwire.torch._recipe import map_arguments

_KEY = f"Autocast{_backend.KEY}"

_NARROW_OPS = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr addbmm baddbmm bmm mm mv matmul einsum linear linalg_vecdot linalg_multi_dot
    scaled_dot_product_attention lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _thnn_fused_lstm_cell _thnn_fused_gru_cell
"""
_F32_OPS = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow softplus
    layer_norm native_layer_norm rms_norm group_norm softmax log_softmax logsumexp
    sum prod cumsum cumprod norm linalg_vector_norm linalg_matrix_norm dist cdist pdist renorm
    cosine_similarity cross_entropy_loss nll_loss nll_loss2d kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss poisson_nll_loss binary_cross_entropy_with_logits cosine_embedding_loss
    hinge_embedding_loss margin_ranking_loss multilabel_margin_loss multi_margin_loss
    soft_margin_loss triplet_margin_loss
"""
_WIDEST_OPS = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == _backend.NAME
    )


def _get_narrow_type(_: Any) -> torch.dtype:
    return torch.get_autocast_dtype(_backend.NAME)


def _get_widest_type(args: Any) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in list_tensors(args) if _is_eligible(tensor)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _run_in_type(
    op: _backend.Op, get_type: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any
) -> Any:
    dtype = get_type(args)
    with _backend.exclude_key(_KEY):
        return op(*map_arguments(lambda x: x.to(dtype) if _is_eligible(x) else x, args), **kwargs)


def register_autocast() -> None:
    _backend.register_fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Callable[[Any], torch.dtype]] = {
        _NARROW_OPS: _get_narrow_type,
        _F32_OPS: lambda _: torch.float32,
        _WIDEST_OPS: _get_widest_type,
    }
    for names, get_type in policies.items():
        for packet in (getattr(aten, name) for name in names.split()):
            for op in (getattr(packet, name) for name in packet.overloads()):
                if not op._schema.is_mutable and _backend.is_dispatched(op):
                    _backend.register_kernel(
                        op, functools.partial(_run_in_type, op, get_type), _KEY
                    )
