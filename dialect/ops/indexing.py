"""Ops whose indices are data. An index out of range is an error when the program runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.access import (
    Access,
    Index,
    Input,
    Lookup,
)
from devir.dialect.definition.op import (
    Constraints,
    Element,
    Elementwise,
    Op,
    Point,
    Role,
    checked_dim,
    common_dtype,
    replaced,
    require_float,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.pointwise.arithmetic import combiner
from devir.dialect.ops.views import Broadcast, permuted_along
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType
from devir.runtime.errors import ExecutionError

OUT_OF_RANGE = "index out of range"


def _require_integers(index: TensorType) -> None:
    if not index.dtype.is_integer:
        raise Invalid(f"needs integer indices, but they are {index.dtype}")


def _in_range(index: Data, size: Size, wrap: bool = False) -> Data:
    index = index.astype(np.int64)
    index = np.where(index < 0, index + size, index) if wrap else index
    if ((index < 0) | (index >= size)).any():
        raise ExecutionError(OUT_OF_RANGE)
    return index


def _check(at: Point, index: Element, size: Size) -> None:
    at.fail(~((index >= 0) & (index < at.integer(size))), OUT_OF_RANGE)


class _Indexed(Op):
    takes_positions = True

    def can_fail(self, result: TensorType) -> bool:
        return True


class CheckedIndex(_Indexed, Elementwise, name="checked_index"):
    """The indices as int64, checked against a dimension of `size`.

    With `wrap`, a negative index counts from the end. Indices into several dimensions are checked with
    this op and then combined into one.
    """

    size: Size
    wrap: bool = False

    def infer(self, need: Constraints, index: TensorType) -> TensorType:
        _require_integers(index)
        return TensorType(index.shape, DType.int64)

    def reference(self, result: TensorType, index: Data) -> Data:
        return _in_range(index, self.size, self.wrap)

    def compute(self, at: Point, index: Element) -> Element:
        index = index.cast(DType.int64)
        index = (index < 0).where(index + at.integer(self.size), index) if self.wrap else index
        _check(at, index, self.size)
        return index


class Gather(_Indexed, name="gather"):
    """`x[:, index]` as in NumPy, for dimension `dim`, which the index's dimensions replace."""

    arity, role = 2, Role.ELEMENTWISE
    dim: int = 0

    def infer(self, need: Constraints, x: TensorType, index: TensorType) -> TensorType:
        _require_integers(index)
        return x.with_shape(replaced(x.shape, checked_dim(self.dim, x.rank), *index.shape))

    def reference(self, result: TensorType, x: Data, index: Data) -> Data:
        return x[(slice(None),) * self.dim + (_in_range(index, x.shape[self.dim]),)]

    def reads(self, index: Index, x: Input, positions: Input) -> list[Access]:
        end, extent = self.dim + positions.type.rank, x.type.shape[self.dim]
        position = positions.at(index[self.dim : end])
        return [position, x.at((*index[: self.dim], Lookup(position, extent).expr, *index[end:]), extent - 1)]

    def compute(self, at: Point, position: Element, x: Element) -> Element:
        _check(at, position.cast(DType.int64), at.inputs[0].shape[self.dim])
        return x

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        return math.prod(result.extents)

    def traffic(self, result: TensorType, *inputs: TensorType) -> int:
        """It reads only the rows that it takes."""
        return super().traffic(result, result, inputs[1])

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return permuted_along(self, self.dim, order, result, x)


class Scatter(_Indexed, name="scatter"):
    """`x` after `x[:, index] = updates`, the inverse of `gather`.

    `combine` is "replace", where the last of equal indices wins, or one of those of `scan`, which
    is applied to the old value and each update in turn.
    """

    arity = 3
    dim: int = 0
    combine: str = "replace"

    def infer(self, need: Constraints, x: TensorType, index: TensorType, updates: TensorType) -> TensorType:
        if self.combine != "replace" and combiner(self.combine).floating:
            require_float(x)
        common_dtype(x, updates)
        Broadcast(Gather(self.dim).infer(need, x, index).shape).infer(need, updates)
        return x

    def reference(self, result: TensorType, x: Data, index: Data, updates: Data) -> Data:
        x, positions = x.copy(), _in_range(index, x.shape[self.dim])
        updates = np.broadcast_to(updates, replaced(x.shape, self.dim, *index.shape))  # type: ignore[arg-type]
        leading: tuple[Any, ...] = (slice(None),) * self.dim
        for source in np.ndindex(index.shape):
            target: Any = (*leading, positions[source], ...)
            value = updates[(*leading, *source, ...)]
            if self.combine != "replace":
                value = convert(combiner(self.combine).reference(result, x[target], value), result.dtype)
            x[target] = value
        return x

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        """It copies the tensor, and then visits each update."""
        updates = sizes.product(replaced(result.shape, self.dim, *inputs[1].shape))
        return sizes.example(result.numel + updates)
