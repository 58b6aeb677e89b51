"""Pointwise ops that change the dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.dialect.constants import Data
from devir.dialect.definition.op import Element
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType


class Cast(Pointwise, name="cast"):
    """Converts to the result's dtype, as PyTorch does: floats truncate, and integers wrap around."""

    dtype: DType

    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        return self.dtype

    def formula(self, x: Any) -> Any:
        return x

    element = formula


class Bitcast(Pointwise, name="bitcast"):
    """The same bits, read as the result's dtype, which has the same size. Neither dtype may be bool."""

    dtype: DType

    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        if inputs[0].dtype.itemsize != self.dtype.itemsize or DType.bool in (inputs[0].dtype, self.dtype):
            raise Invalid(f"cannot read {inputs[0].dtype} as {self.dtype}; use numbers of one size")
        return self.dtype

    def conversions(self, inputs: Sequence[TensorType], result: DType) -> list[tuple[DType, ...]]:
        return [()]

    def formula(self, x: Data) -> Data:
        return x.view(self.dtype.numpy)

    def element(self, x: Element) -> Element:
        return x.bitcast(self.dtype)
