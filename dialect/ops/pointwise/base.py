"""What all pointwise ops share.

The inputs are converted to the compute type of the result, and the answer is rounded once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Constraints, Element, Elementwise, Op, Point
from devir.dialect.diagnostics import Invalid
from devir.dialect.types import TensorType, promote
from devir.runtime.dtypes import DType

_KIND_NAMES = {"b": "bool", "i": "integer", "f": "floating-point"}


class Pointwise(Elementwise):
    """`formula` is the meaning in NumPy, and `element` the same inside a kernel."""

    # The promoted types that it is defined on: bool, integer, float.
    kinds: ClassVar[str] = "bif"
    # Whether bools and integers promote to float32.
    floating: ClassVar[bool] = False
    formula: ClassVar[Callable[..., Any]]
    element: ClassVar[Callable[..., Element]]

    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        dtype = promote(inputs)
        if self.floating and not dtype.is_float:
            return DType.float32
        if ("f" if dtype.is_float else "i" if dtype.is_integer else "b") not in self.kinds:
            kinds = " and ".join(_KIND_NAMES[kind] for kind in self.kinds)
            raise Invalid(
                f"is defined on {kinds} types, but its inputs give {dtype}; convert with devir.cast"
            )
        return dtype

    def conversions(self, inputs: Sequence[TensorType], result: DType) -> list[tuple[DType, ...]]:
        """The types that each input is converted to, in turn."""
        return [(result.compute,)] * len(inputs)

    def infer(self, need: Constraints, *inputs: TensorType) -> TensorType:
        return TensorType(need.broadcast(*(tensor.shape for tensor in inputs)), self.result_dtype(inputs))

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        # A scalar beside a 16-bit tensor is held as a rank-0 float32, and must not widen the result.
        others = [tensor for tensor in inputs if tensor.rank or tensor.dtype is not dtype.compute]
        return bool(others) and self.result_dtype(others) is dtype

    def reference(self, result: TensorType, *inputs: Data) -> Data:
        types = [TensorType(data.shape, DType.of(data.dtype)) for data in inputs]
        converted = []
        for data, steps in zip(inputs, self.conversions(types, result.dtype), strict=True):
            for dtype in steps:
                data = convert(data, dtype)
            converted.append(data)
        return self.formula(*converted)

    def compute(self, at: Point, *inputs: Element) -> Element:
        steps = zip(inputs, self.conversions(at.inputs, at.dtype), strict=True)
        converted = (functools.reduce(lambda x, dtype: x.cast(dtype), dtypes, x) for x, dtypes in steps)
        return self.element(*converted).cast(at.dtype)

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return (self, list(order)) if result.rank == len(order) else None


class Binary(Pointwise):
    arity = 2


class Comparison(Binary):
    def result_dtype(self, inputs: Sequence[TensorType]) -> DType:
        return DType.bool

    def conversions(self, inputs: Sequence[TensorType], result: DType) -> list[tuple[DType, ...]]:
        common = promote(inputs)
        return [(common, common.compute)] * 2
