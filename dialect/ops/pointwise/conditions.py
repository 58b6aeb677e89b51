"""Pointwise ops that make a bool or act on one. Their inputs broadcast."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from devir.dialect.constants import Data
from devir.dialect.definition.op import Element
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.pointwise.base import Binary, Comparison, Pointwise
from devir.dialect.types import TensorType, promote
from devir.runtime.dtypes import DType
from devir.runtime.errors import ExecutionError


class Eq(Comparison, name="eq"):
    """`a == b`, in the inputs' promoted type."""

    formula = np.equal

    def element(self, a: Element, b: Element) -> Element:
        return a.eq(b)


class Ne(Comparison, name="ne"):
    """`a != b`, in the inputs' promoted type."""

    formula = np.not_equal

    def element(self, a: Element, b: Element) -> Element:
        return a.ne(b)


class Lt(Comparison, name="lt"):
    """`a < b`, in the inputs' promoted type."""

    formula, element = np.less, staticmethod(operator.lt)


class Le(Comparison, name="le"):
    """`a <= b`, in the inputs' promoted type."""

    formula, element = np.less_equal, staticmethod(operator.le)


class Gt(Comparison, name="gt"):
    """`a > b`, in the inputs' promoted type."""

    formula, element = np.greater, staticmethod(operator.gt)


class Ge(Comparison, name="ge"):
    """`a >= b`, in the inputs' promoted type."""

    formula, element = np.greater_equal, staticmethod(operator.ge)


class Where(Pointwise, name="where"):
    """`a` where the bool `condition` holds, else `b`."""

    arity = 3
    formula = staticmethod(np.where)

    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        if inputs[0].dtype is not DType.bool:
            raise Invalid(f"needs a bool condition, but it is {inputs[0].dtype}; compare it with devir.ne")
        return promote(inputs[1:])

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        return False

    def conversions(self, inputs: Sequence[TensorType], result: DType) -> list[tuple[DType, ...]]:
        return [(), (result,), (result,)]

    def element(self, condition: Element, a: Element, b: Element) -> Element:
        return condition.where(a, b)


class Checked(Binary, name="checked"):
    """`a`. Wherever the bool `b` is false, the call fails with `message`."""

    message: str = "a check failed"

    def can_fail(self, result: TensorType) -> bool:
        return True

    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        if inputs[1].dtype is not DType.bool:
            raise Invalid(f"needs a bool condition, but it is {inputs[1].dtype}; compare it with devir.ne")
        return inputs[0].dtype

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        return False

    def conversions(self, inputs: Sequence[TensorType], result: DType) -> list[tuple[DType, ...]]:
        return [(), ()]

    def formula(self, a: Data, holds: Data) -> Data:
        a, holds = np.broadcast_arrays(a, holds)
        if not holds.all():
            raise ExecutionError(self.message)
        return a

    def element(self, a: Element, holds: Element) -> Element:
        a.code.fault(~holds, self.message)
        return a
