"""Ops that go along one dimension in order."""

from __future__ import annotations

import math

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import (
    SERIAL_COST,
    Constraints,
    Op,
    checked_dim,
    require_float,
)
from devir.dialect.ops.pointwise.arithmetic import combiner
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType


class Scan(Op, name="scan"):
    """The running result of `combine` along `dim`: "add", "mul", "maximum", "minimum" or "logaddexp".

    Floats accumulate in float64.
    """

    cost = SERIAL_COST  # Each step waits for the one before.
    dim: int
    combine: str = "add"

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        checked_dim(self.dim, x.rank)
        return require_float(x) if combiner(self.combine).floating else x

    @staticmethod
    def accumulator(dtype: DType) -> DType:
        return DType.float64 if dtype.is_float else dtype

    def starts_at_zero(self, dtype: DType) -> bool:
        """PyTorch's running sum starts at 0.0, so it is never -0.0."""
        return self.combine == "add" and dtype.is_float

    def reference(self, result: TensorType, x: Data) -> Data:
        wide = self.accumulator(result.dtype)
        ufunc = getattr(np, self.combine.replace("mul", "multiply"))
        running = ufunc.accumulate(convert(x, wide), self.dim, wide.numpy)
        return running + 0.0 if self.starts_at_zero(wide) else running


class Argsort(Op, name="argsort"):
    """The int64 positions that sort dimension `dim`. It is stable, and NaN is greater than any number."""

    dim: int
    descending: bool = False

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        checked_dim(self.dim, x.rank)
        return TensorType(x.shape, DType.int64)

    def reference(self, result: TensorType, x: Data) -> Data:
        x = convert(x, DType.of(x.dtype).compute)
        if not self.descending:
            return np.argsort(x, self.dim, stable=True)
        backwards = np.argsort(np.flip(x, self.dim), self.dim, stable=True)
        return np.flip(x.shape[self.dim] - 1 - backwards, self.dim)

    def _rounds(self, x: TensorType) -> int:
        return max(x.extents[self.dim] - 1, 1).bit_length()

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        return math.prod(result.extents) * self._rounds(inputs[0]) * SERIAL_COST

    def traffic(self, result: TensorType, *inputs: TensorType) -> int:
        return super().traffic(result, *inputs) * self._rounds(inputs[0])
