"""Ops that bring data into being, or onto a device."""

from __future__ import annotations

import numpy as np

from devir.dialect.constants import Data, Weights, convert, fits
from devir.dialect.definition.access import (
    Access,
    Index,
)
from devir.dialect.definition.op import (
    Constraints,
    Element,
    Op,
    Point,
    Role,
    checked_dim,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import ScalarType, Shape, TensorType
from devir.runtime.dtypes import DType


class Constant(Op, name="constant"):
    """The tensor `value`, written in the IR."""

    arity, role = 0, Role.BUFFER
    value: Data

    def infer(self, need: Constraints) -> TensorType:
        return TensorType(self.value.shape, DType.of(self.value.dtype))

    def reference(self, result: TensorType) -> Data:
        return self.value


class Weight(Op, name="weight"):
    """The constant stored under `key` in the module's weights, outside the IR."""

    arity, role = 0, Role.BUFFER
    key: str
    shape: Shape
    dtype: DType

    def infer(self, need: Constraints) -> TensorType:
        if not all(isinstance(size, int) for size in self.shape):
            raise Invalid("needs a static shape")
        return TensorType(self.shape, self.dtype)

    def reference(self, result: TensorType, weights: Weights) -> Data:
        return self.elements(result, weights).reshape(result.extents)

    def elements(self, result: TensorType, weights: Weights) -> Data:
        """An array that has them in row-major order, in any shape. It is never a copy."""
        if self.key not in weights:
            raise Invalid(
                f"refers to '{self.key}', which is not among the weights; pass the file that has it"
            )
        data = weights[self.key]
        if not fits(self.key, data, TensorType(self.shape, self.dtype)):
            found = TensorType(data.shape, DType.of(data.dtype))
            raise Invalid(f"has the type {result}, but the weight '{self.key}' is {found}")
        return data


class Generated(Op):
    """A tensor that a kernel makes up, so that it needs no memory."""

    role = Role.INDEXING

    def reads(self, index: Index) -> list[Access]:
        return []


class Full(Generated, name="full"):
    """A tensor filled with a scalar, converted to the result's dtype. It folds into kernels."""

    takes_scalars, cost = True, 0
    shape: Shape
    dtype: DType

    def infer(self, need: Constraints, value: TensorType) -> TensorType:
        if not isinstance(value, ScalarType):
            raise Invalid("takes a scalar, but has a tensor; use devir.broadcast")
        return TensorType(need.sizes(self.shape), self.dtype)

    def reference(self, result: TensorType, value: Data) -> Data:
        return np.broadcast_to(convert(value, self.dtype), result.extents)

    def compute(self, at: Point) -> Element:
        return at.scalar()


class Iota(Generated, name="iota"):
    """Each element is its own index in dimension `dim`."""

    arity = 0
    shape: Shape
    dtype: DType
    dim: int = 0

    def infer(self, need: Constraints) -> TensorType:
        checked_dim(self.dim, len(self.shape))
        return TensorType(need.sizes(self.shape), self.dtype)

    def reference(self, result: TensorType) -> Data:
        return np.broadcast_to(np.indices(result.extents, sparse=True)[self.dim], result.extents)

    def compute(self, at: Point) -> Element:
        return at.integer(at.access.index[self.dim]).cast(self.dtype)

    def coordinates_used(self, index: Index) -> list[Size]:
        return [index[self.dim]]


class Copy(Op, name="copy"):
    """The same values on the result's device. It is the only op that may read from another device."""

    role = Role.BUFFER

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        return x

    def reference(self, result: TensorType, x: Data) -> Data:
        return x
