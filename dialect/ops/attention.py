"""Attention, as PyTorch's function defines it and as models write it out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Composite, Constraints, Element, require_float
from devir.dialect.ops.linear import Matmul, require_rank, wide_matmul
from devir.dialect.ops.views import Broadcast
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


class Attention(Composite, name="attention"):
    """`softmax(scale * q @ k^T + mask) @ v`, for `q: [..., m, d]`, `k: [..., n, d]` and `v: [..., n, e]`.

    The leading dimensions broadcast, and the optional mask broadcasts to the scores. A bool mask is false
    where a key is hidden. With `causal`, query `i` sees the keys up to `i`. One that sees none gives zeros.
    A kernel may skip a hidden key, so a NaN in one need not reach the result.
    """

    arity, optional_input = 3, True
    scale: float
    causal: bool = False
    # The score that a bool mask gives a hidden key, and the result of a query whose scores are all -inf.
    fill, unseeing = -math.inf, 0.0
    skips_hidden_keys = True

    def infer(
        self, need: Constraints, q: TensorType, k: TensorType, v: TensorType, *masks: TensorType
    ) -> TensorType:
        require_rank(k, 2)
        scores = Matmul().infer(
            need, require_float(q), k.with_shape((*k.shape[:-2], k.shape[-1], k.shape[-2]))
        )
        for mask in masks:
            if mask.dtype is not DType.bool:
                require_float(mask)
            Broadcast(scores.shape).infer(need, mask)
        return Matmul().infer(need, scores, v)

    def sum_dtype(self, scores: DType, mask: DType) -> DType:
        """What the scores are rounded to after a mask is added."""
        return scores

    def masked(self, scores: Element, *masks: Element, where: Callable[..., Element]) -> Element:
        """For tensors, and for values inside a kernel."""
        for mask in masks:
            if mask.dtype is DType.bool:
                scores = where(mask, scores, self.fill)
            else:
                total = scores + mask.cast(scores.dtype)
                scores = total.cast(self.sum_dtype(scores.dtype, mask.dtype)).cast(scores.dtype)
        return scores

    def reference(self, result: TensorType, q: Data, k: Data, v: Data, *masks: Data) -> Data:
        scores = wide_matmul(q, k.swapaxes(-1, -2)) * self.scale
        for mask in masks:
            if mask.dtype == bool:
                scores = np.where(mask, scores, self.fill)
            else:
                rounded = self.sum_dtype(DType.float64, DType.of(mask.dtype))
                scores = convert(convert(scores + convert(mask, DType.float64), rounded), DType.float64)
        if self.causal:
            scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, -np.inf)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = powers.sum(-1, keepdims=True)
        return wide_matmul(powers * np.where(total == 0, self.unseeing, 1 / total), v)

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        *_, keys, depth = inputs[1].extents
        return 2 * keys * math.prod(result.extents[:-1]) * (depth + result.extents[-1])

    def decompose(self, q: Array, k: Array, v: Array, *masks: Array) -> Array:
        wide, builder = q.dtype.compute, q.builder
        scores = self.masked(
            (q.cast(wide) @ k.cast(wide).transpose(-1, -2)) * self.scale, *masks, where=builder.where
        )
        if self.causal:
            rows, columns = (builder.iota(scores.shape[-2:], dim) for dim in (0, 1))
            scores = builder.where(columns <= rows, scores, -math.inf)
        peak = scores.amax(-1, keepdim=True, allow_empty=True)
        powers = (scores - builder.where(peak.eq(-math.inf), 0.0, peak)).exp()
        total = powers.sum(-1, keepdim=True)
        return ((powers * builder.where(total.eq(0), self.unseeing, 1 / total)) @ v.cast(wide)).cast(q.dtype)


class ExplicitAttention(Attention, name="explicit_attention"):
    """Attention that was written as separate ops, whose results it keeps.

    A bool mask replaces a score by `fill`, and the sum with another mask is rounded to that mask's dtype. A
    query whose scores are all -inf gives NaN, and so does a NaN in the value of a hidden key.
    """

    internal, unseeing, skips_hidden_keys = True, math.nan, False
    fill: float = -math.inf

    def sum_dtype(self, scores: DType, mask: DType) -> DType:
        return mask


class TwiceMaskedAttention(ExplicitAttention, name="twice_masked_attention"):
    """The same with two masks, which apply in turn."""

    arity, optional_input = 5, False


ATTENTIONS = (Attention, ExplicitAttention, TwiceMaskedAttention)
