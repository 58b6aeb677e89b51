"""Matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Constraints, Op, common_dtype
from devir.dialect.diagnostics import Invalid
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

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
