"""CUDA's autocast, which does not apply to tensors that really are on the CPU.

The lists are those of ATen/autocast_mode.h, with the Python functions that call their ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend.kernels import HALVES, LOWER_PRECISION, in_float32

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


def adapted(machine: Machine, func: Any, name: str, operands: list[torch.Tensor]) -> Callable[..., Any]:
    """`func`, with the dtypes that it has on a GPU."""
    if not torch.is_autocast_enabled("cuda"):
        return func
    if name in LOWER_PRECISION:
        return functools.partial(in_float32, func, torch.get_autocast_dtype("cuda"))
    if name == "binary_cross_entropy":
        machine.log.error(
            "binary_cross_entropy and BCELoss are refused under CUDA autocast; "
            "drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )
    elif name not in FLOAT32 and name not in WIDEST:
        return func
    dtypes = {tensor.dtype for tensor in operands if tensor.is_floating_point()}
    is_widened = dtypes & HALVES and (name not in WIDEST or len(dtypes) > 1)
    return functools.partial(in_float32, func, torch.float32) if is_widened else func
