"""CUDA's autocast, which does not apply to tensors that really are on the CPU.

The lists are those of ATen/autocast_mode.h, with the Python functions that call their ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devir.frontend.check.machine import Machine

LOWER_PRECISION = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    __matmul__ __rmatmul__ linalg_matmul multi_head_attention_forward lstm gru rnn_tanh rnn_relu
    """.split()  # noqa: SIM905
)
FLOAT32 = frozenset(
    """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp prod softmax log_softmax cumprod cumsum
    linalg_vector_norm linalg_matrix_norm sum norm
    __pow__ __rpow__ __rdiv__ cross_entropy interpolate normalize softmin linalg_norm
    """.split()  # noqa: SIM905
)
WIDEST = frozenset(
    """
    addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add grid_sample
    """.split()  # noqa: SIM905
)
_AFFECTED = LOWER_PRECISION | FLOAT32 | WIDEST | {"binary_cross_entropy"}
_HALVES = {torch.float16, torch.bfloat16}


def adapted(machine: Machine, func: Any, name: str, operands: list[torch.Tensor]) -> Callable[..., Any]:
    """`func`, with the dtypes that it has on a GPU."""
    if name not in _AFFECTED:
        return func
    dtypes = {tensor.dtype for tensor in operands if tensor.is_floating_point()}
    if not torch.is_autocast_enabled("cuda"):
        is_half = name in LOWER_PRECISION and len(dtypes) == 1 and dtypes <= _HALVES
        return functools.partial(_in_float32, func, dtypes.pop()) if is_half else func
    if name in LOWER_PRECISION:
        return functools.partial(_in_float32, func, torch.get_autocast_dtype("cuda"))
    if name == "binary_cross_entropy":
        machine.log.error(
            "binary_cross_entropy and BCELoss are refused under CUDA autocast; "
            "drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )
    is_widened = dtypes & _HALVES and (name not in WIDEST or len(dtypes) > 1)
    return functools.partial(_in_float32, func, torch.float32) if is_widened else func


def _in_float32(func: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Only the result is rounded to `dtype`. Many CPUs compute in 16 bits a hundred times more slowly."""
    if kwargs.get("out") is not None or kwargs.get("dtype") is not None:
        return func(*args, **kwargs)
    args = tuple(_converted(each, _HALVES, torch.float32) for each in args)
    kwargs = {key: _converted(each, _HALVES, torch.float32) for key, each in kwargs.items()}
    return _converted(func(*args, **kwargs), {torch.float32}, dtype)


def _converted(value: Any, old: set[torch.dtype], new: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(new) if value.dtype in old else value
    if type(value) in (list, tuple):
        return type(value)(_converted(each, old, new) for each in value)
    return value
