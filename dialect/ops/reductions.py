"""Reductions over the dimensions `dims`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.access import (
    Access,
    Index,
    Input,
    counting,
)
from devir.dialect.definition.op import (
    Composite,
    Constraints,
    Op,
    Role,
    checked_dims,
    require_float,
)
from devir.dialect.ops.pointwise import arithmetic
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.symbolic import sizes
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


class OverDims(Op):
    dims: tuple[int, ...]
    keepdim: bool = False

    def reduced(self, x: TensorType, dtype: DType) -> TensorType:
        checked_dims(self.dims, x.rank)
        kept = [(dim, size) for dim, size in enumerate(x.shape) if self.keepdim or dim not in self.dims]
        return TensorType(tuple(1 if dim in self.dims else size for dim, size in kept), dtype)

    def require_elements(self, need: Constraints, x: TensorType) -> None:
        for dim in self.dims:
            need.at_most(1, x.shape[dim], f"dimension {dim} must have at least {{}} element, but it has {{}}")


class Reduction(OverDims):
    """Folds `combine` over the elements, in any order, in the compute type of the result."""

    role = Role.REDUCTION
    combine: ClassVar[Pointwise]

    def identity(self, dtype: DType) -> float:
        raise NotImplementedError

    def reduced_index(self, x: TensorType) -> Index:
        """What it runs over. Reductions over equal sizes share counters, and so share accesses."""
        return counting("r", tuple(x.shape[dim] for dim in sorted(self.dims)))

    def reads(self, index: Index, x: Input) -> list[Access]:
        kept = (at for dim, at in enumerate(index) if not (self.keepdim and dim in self.dims))
        running = iter(self.reduced_index(x.type))
        return [x.at(tuple(next(running if dim in self.dims else kept) for dim in range(x.type.rank)))]

    def permuted(self, order: Sequence[int], result: TensorType, x: TensorType) -> tuple[Op, list[int]]:
        dims = tuple(sorted(order[dim] for dim in self.dims))
        kept = sorted(dim for dim in order if self.keepdim or dim not in dims)
        return dataclasses.replace(self, dims=dims), [kept.index(dim) for dim in order if dim in kept]


class Accumulation(Reduction):
    ufunc: ClassVar[np.ufunc]

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        return self.reduced(x, x.dtype if x.dtype.is_float else DType.int64)

    def reference(self, result: TensorType, x: Data) -> Data:
        wide = DType.float64 if result.dtype.is_float else DType.int64
        return self.ufunc.reduce(convert(x, wide), self.dims, keepdims=self.keepdim)

    def identity(self, dtype: DType) -> float:
        return int(self.ufunc.identity)


class Sum(Accumulation, name="sum"):
    """The sum over `dims`. Integers and bools give int64."""

    combine, ufunc = arithmetic.Add(), np.add


class Prod(Accumulation, name="prod"):
    """The product over `dims`. Integers and bools give int64."""

    combine, ufunc = arithmetic.Mul(), np.multiply


class Extreme(Reduction):
    greatest: ClassVar[bool]
    allow_empty: bool = False

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        result = self.reduced(x, x.dtype)
        if not self.allow_empty:
            self.require_elements(need, x)
        return result

    def reference(self, result: TensorType, x: Data) -> Data:
        ufunc: np.ufunc = np.maximum if self.greatest else np.minimum
        x, initial = convert(x, result.dtype.compute), self.identity(result.dtype)
        return ufunc.reduce(x, self.dims, keepdims=self.keepdim, initial=initial)

    def identity(self, dtype: DType) -> float:
        if dtype.is_integer:
            return np.iinfo(dtype.numpy).min if self.greatest else np.iinfo(dtype.numpy).max
        return (-math.inf if self.greatest else math.inf) if dtype.is_float else not self.greatest


class Amax(Extreme, name="amax"):
    """The greatest element over `dims`, or NaN if there is one.

    An empty dimension in `dims` is an error, or with `allow_empty` gives the least value of the dtype.
    """

    combine, greatest = arithmetic.Maximum(), True


class Amin(Extreme, name="amin"):
    """The least element over `dims`, or NaN if there is one.

    An empty dimension in `dims` is an error, or with `allow_empty` gives the greatest value of the dtype.
    """

    combine, greatest = arithmetic.Minimum(), False


class Mean(OverDims, Composite, name="mean"):
    """The mean over `dims`."""

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        return self.reduced(x, require_float(x).dtype)

    def reference(self, result: TensorType, x: Data) -> Data:
        count = np.float64(math.prod(x.shape[dim] for dim in self.dims))
        return convert(x, DType.float64).sum(self.dims, keepdims=self.keepdim) / count

    def decompose(self, x: Array) -> Array:
        count = sizes.product(x.shape[dim] for dim in self.dims)
        return (x.cast(x.dtype.compute).sum(self.dims, self.keepdim) / count).cast(x.dtype)
