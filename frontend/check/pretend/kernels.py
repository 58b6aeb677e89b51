"""Calls that a GPU has kernels for, and the CPU has none or only very slow ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

HALVES = {torch.float16, torch.bfloat16}
# The products and convolutions, which are also the ops that autocast runs in 16 bits.
LOWER_PRECISION = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    __matmul__ __rmatmul__ linalg_matmul multi_head_attention_forward lstm gru rnn_tanh rnn_relu
    """.split()  # noqa: SIM905
)
# PyTorch's OpInfo database lists 16-bit floats for these on CUDA only.
_NO_HALVES = {
    "avg_pool3d",
    "interpolate",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "rrelu",
    "polygamma",
}
_WIDENED = LOWER_PRECISION | _NO_HALVES
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}


def on_cpu(func: Any, name: str, operands: list[torch.Tensor], kwargs: dict[str, Any]) -> Callable[..., Any]:
    if name in _ATTENTION and not torch.backends.cuda.math_sdp_enabled():
        func = sdpa_kernel(SDPBackend.MATH)(func)  # in place of the CUDA kernel that was chosen
    if name == "histc" and not operands[0].is_floating_point():
        return lambda input, *args, **kwargs: func(input.double(), *args, **kwargs).to(input.dtype)
    if name in LOWER_PRECISION and "out_dtype" in kwargs:
        return lambda *args, out_dtype, **kwargs: in_float32(func, out_dtype, *args, **kwargs)
    if name in _WIDENED and not torch.is_autocast_enabled("cuda"):
        dtypes = {tensor.dtype for tensor in operands if tensor.is_floating_point()}
        if len(dtypes) == 1 and dtypes <= HALVES:
            return functools.partial(in_float32, func, dtypes.pop())
    return func


def in_float32(func: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Only the result is rounded to `dtype`. Many CPUs compute in 16 bits a hundred times more slowly."""
    if kwargs.get("out") is not None or kwargs.get("dtype") is not None:
        return func(*args, **kwargs)
    args = tuple(_converted(each, HALVES, torch.float32) for each in args)
    kwargs = {key: _converted(each, HALVES, torch.float32) for key, each in kwargs.items()}
    return _converted(func(*args, **kwargs), {torch.float32}, dtype)


def _converted(value: Any, old: set[torch.dtype], new: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(new) if value.dtype in old else value
    if type(value) in (list, tuple):
        return type(value)(_converted(each, old, new) for each in value)
    return value
