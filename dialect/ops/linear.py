"""Matmul and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import (
    Composite,
    Constraints,
    Op,
    common_dtype,
    require_float,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.views import Broadcast
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array

# The unit attribute of a function whose float32 products on a GPU may round their inputs to TF32.
ALLOWS_TF32 = "devir.allow_tf32"


def require_rank(tensor: TensorType, least: int) -> None:
    if tensor.rank < least:
        raise Invalid(f"needs inputs of rank {least} or more, but one is {tensor}; use devir.reshape")


def wide_matmul(a: Data, b: Data) -> Data:
    wide = DType.float64 if DType.of(a.dtype).is_float else DType.int64
    return convert(a, wide) @ convert(b, wide)


class Contraction(Op):
    """It sums in the compute type, and its result may have that type, so that a bias is added unrounded."""

    arity = 2

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        return dtype is inputs[0].dtype.compute

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        return 2 * math.prod(result.extents) * inputs[0].extents[-1]


class Matmul(Contraction, name="matmul"):
    """`[..., m, k]` times `[..., k, n]`, with leading dimensions broadcast.

    It sums in the compute type, which the result may have as well.
    """

    def infer(self, need: Constraints, a: TensorType, b: TensorType) -> TensorType:
        require_rank(a, 2)
        require_rank(b, 2)
        if common_dtype(a, b) is DType.bool:
            raise Invalid("cannot multiply bool matrices; convert them with devir.cast")
        need.same(a.shape[-1], b.shape[-2], f"cannot multiply {a} by {b}: the inner sizes")
        return a.with_shape((*need.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, result: TensorType, a: Data, b: Data) -> Data:
        return wide_matmul(a, b)


class Attention(Composite, name="attention"):
    """`softmax(scale * q @ k^T + mask) @ v`, for `q: [..., m, d]`, `k: [..., n, d]` and `v: [..., n, e]`.

    The leading dimensions broadcast, and the optional mask broadcasts to the scores. A bool mask is false
    where a key is hidden. With `causal`, query `i` sees the keys up to `i`. One that sees none gives zeros.
    A kernel may skip a hidden key, so a NaN in one need not reach the result.
    """

    arity, optional_input = 3, True
    scale: float
    causal: bool = False

    def infer(
        self, need: Constraints, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType
    ) -> TensorType:
        require_rank(k, 2)
        scores = Matmul().infer(
            need, require_float(q), k.with_shape((*k.shape[:-2], k.shape[-1], k.shape[-2]))
        )
        for given in mask:
            if given.dtype is not DType.bool:
                require_float(given)
            Broadcast(scores.shape).infer(need, given)
        return Matmul().infer(need, scores, v)

    def reference(self, result: TensorType, q: Data, k: Data, v: Data, *mask: Data) -> Data:
        scores = wide_matmul(q, k.swapaxes(-1, -2)) * self.scale
        for given in mask:
            scores = scores + (
                np.where(given, 0, -np.inf) if given.dtype == bool else convert(given, DType.float64)
            )
        if self.causal:
            scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, -np.inf)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = powers.sum(-1, keepdims=True)
        return wide_matmul(powers / np.where(total == 0, 1, total), v)

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        *_, keys, depth = inputs[1].extents
        return 2 * keys * math.prod(result.extents[:-1]) * (depth + result.extents[-1])

    def decompose(self, q: Array, k: Array, v: Array, *mask: Array) -> Array:
        wide, builder = q.dtype.compute, q.builder
        scores = (q.cast(wide) @ k.cast(wide).transpose(-1, -2)) * self.scale
        for given in mask:
            scores = scores + (
                builder.where(given, 0.0, -math.inf) if given.dtype is DType.bool else given
            ).cast(wide)
        if self.causal:
            rows, columns = (builder.iota(scores.shape[-2:], dim) for dim in (0, 1))
            scores = builder.where(columns <= rows, scores, -math.inf)
        peak = scores.amax(-1, keepdim=True, allow_empty=True)
        powers = (scores - builder.where(peak.eq(-math.inf), 0.0, peak)).exp()
        total = powers.sum(-1, keepdim=True)
        return ((powers * builder.where(total.eq(0), 1.0, 1 / total)) @ v.cast(wide)).cast(q.dtype)
