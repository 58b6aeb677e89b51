"""Ops that rearrange elements. They fold into the indexing of the kernels that read them."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.dialect.constants import Data
from devir.dialect.definition.access import (
    Access,
    Index,
    Input,
    broadcast_index,
    flatten,
    unflatten,
)
from devir.dialect.definition.op import (
    Constraints,
    Element,
    Elementwise,
    Op,
    Point,
    Role,
    checked_dim,
    checked_dims,
    common_dtype,
    replaced,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import Shape, TensorType, show_shape


def _reshaped(index: Index, source: Shape, target: Shape) -> Index:
    # Runs of dimensions with equal products map independently, which keeps most coordinates free of division.
    if source == target:
        return index
    for cut in range(1, len(source) + 1):
        for other in range(1, len(target) + 1):
            if (cut, other) != (len(source), len(target)) and (
                sizes.product(source[:cut]) == sizes.product(target[:other]) != 0
            ):
                head = unflatten(flatten(index[:cut], source[:cut]), target[:other])
                return head + _reshaped(index[cut:], source[cut:], target[other:])
    return unflatten(flatten(index, source), target)


def permuted_along(
    op: Any, dim: int, order: Sequence[int], result: TensorType, x: TensorType
) -> tuple[Op, list[int]] | None:
    """`Op.permuted` for an op that changes only the dimension `dim` of `x`, into any number of them."""
    if x.rank != len(order):
        return None
    split, added = order[dim], result.rank - x.rank
    dims = [at + added * (at > split) for at in order]
    dims[dim : dim + 1] = range(split, split + added + 1)
    return dataclasses.replace(op, dim=split), dims


class View(Op):
    """Each element of the result is an element of the input."""

    role, cost = Role.INDEXING, 0

    def reads(self, index: Index, x: Input) -> list[Access]:
        return [x.at(self.source(index, x.type))]

    def compute(self, at: Point, x: Element) -> Element:
        return x

    def source(self, index: Index, x: TensorType) -> Index:
        """Where the result's element `index` lies in `x`."""
        raise NotImplementedError


class Rearrangement(View):
    """A view that has each element of its input exactly once."""

    def is_one_to_one(self, result: TensorType, x: TensorType) -> bool:
        return True


class Reshape(Rearrangement, name="reshape"):
    """The same elements, in row-major order, in the result's shape."""

    shape: Shape

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        result = x.with_shape(need.sizes(self.shape))
        if x.numel != result.numel:
            what = f"cannot reshape {show_shape(x.shape)} to {show_shape(self.shape)}: the element counts"
            need.same(x.numel, result.numel, what)
        return result

    def reference(self, result: TensorType, x: Data) -> Data:
        return x.reshape(result.extents)

    def source(self, index: Index, x: TensorType) -> Index:
        return _reshaped(index, self.shape, x.shape)

    def target(self, index: Index, result: TensorType, x: TensorType) -> Index:
        return _reshaped(index, x.shape, self.shape)


class Permute(Rearrangement, name="permute"):
    """Dimension `i` of the result is dimension `dims[i]` of the input."""

    dims: tuple[int, ...]

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        if sorted(self.dims) != list(range(x.rank)):
            raise Invalid(
                f"needs dims to name each of the input's {x.rank} dimensions once, not {list(self.dims)}"
            )
        return x.with_shape(x.shape[dim] for dim in self.dims)

    def reference(self, result: TensorType, x: Data) -> Data:
        return x.transpose(self.dims)

    def source(self, index: Index, x: TensorType) -> Index:
        return tuple(index[self.dims.index(dim)] for dim in range(x.rank))

    def target(self, index: Index, result: TensorType, x: TensorType) -> Index:
        return tuple(index[dim] for dim in self.dims)


class Flip(Rearrangement, name="flip"):
    """Reverses the dimensions `dims`."""

    dims: tuple[int, ...]

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        checked_dims(self.dims, x.rank)
        return x

    def reference(self, result: TensorType, x: Data) -> Data:
        return np.flip(x, self.dims)

    def source(self, index: Index, x: TensorType) -> Index:
        return tuple(x.shape[dim] - 1 - at if dim in self.dims else at for dim, at in enumerate(index))

    def target(self, index: Index, result: TensorType, x: TensorType) -> Index:
        return self.source(index, x)

    def permuted(self, order: Sequence[int], result: TensorType, x: TensorType) -> tuple[Op, list[int]]:
        return Flip(tuple(sorted(order[dim] for dim in self.dims))), list(order)


class Broadcast(View, name="broadcast"):
    """Repeats the input along new leading dimensions and along those of size 1."""

    shape: Shape

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        what = f"cannot broadcast {show_shape(x.shape)} to {show_shape(self.shape)}"
        if x.rank > len(self.shape):
            raise Invalid(f"{what}: the rank cannot fall")
        for size, wanted in zip(reversed(x.shape), reversed(self.shape), strict=False):
            if size != 1:
                need.same(size, wanted, f"{what}: sizes other than 1")
        return x.with_shape(need.sizes(self.shape))

    def reference(self, result: TensorType, x: Data) -> Data:
        return np.broadcast_to(x, result.extents)

    def source(self, index: Index, x: TensorType) -> Index:
        return broadcast_index(index, x.shape)


class Slice(View, name="slice"):
    """`length` elements of dimension `dim`, from `start` on and `step` apart. All must be in range."""

    dim: int
    start: Size
    length: Size
    step: int = 1

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        size = x.shape[checked_dim(self.dim, x.rank)]
        if self.step < 1:
            raise Invalid(f"needs a positive step, not {self.step}; use devir.flip to reverse")
        need.at_most(0, self.start, "the start must be at least {}, but it is {}")
        end = self.start + (self.length - 1) * self.step + 1
        need.at_most(end, size, f"the slice needs {{}} elements in dimension {self.dim}, but there are {{}}")
        return x.with_shape(need.sizes(replaced(x.shape, self.dim, self.length)))

    def reference(self, result: TensorType, x: Data) -> Data:
        return x[
            (slice(None),) * self.dim + (slice(self.start, self.start + self.length * self.step, self.step),)
        ]

    def source(self, index: Index, x: TensorType) -> Index:
        return replaced(index, self.dim, self.start + index[self.dim] * self.step)

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return permuted_along(self, self.dim, order, result, x)


class Window(View, name="window"):
    """Splits dimension `dim` in two: the windows, which start `step` apart, and each one's `size` elements.

    The elements of a window are `dilation` apart. Pooling is a reduction over windows.
    """

    dim: int
    size: int
    step: int = 1
    dilation: int = 1

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        length = x.shape[checked_dim(self.dim, x.rank)]
        if min(self.size, self.step, self.dilation) < 1:
            raise Invalid(
                f"needs a positive size, step and dilation, not {self.size}, {self.step}, {self.dilation}"
            )
        span = self.dilation * (self.size - 1) + 1
        need.at_most(span, length, f"a window spans {{}} elements, but dimension {self.dim} has only {{}}")
        return x.with_shape(
            replaced(x.shape, self.dim, sizes.floordiv(length - span, self.step) + 1, self.size)
        )

    def reference(self, result: TensorType, x: Data) -> Data:
        window, element = np.indices(result.extents[self.dim : self.dim + 2])
        return x.take(window * self.step + element * self.dilation, self.dim)

    def source(self, index: Index, x: TensorType) -> Index:
        window, element = index[self.dim : self.dim + 2]
        return (*index[: self.dim], window * self.step + element * self.dilation, *index[self.dim + 2 :])

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return permuted_along(self, self.dim, order, result, x)


class Relayout(Permute, name="relayout"):
    """A permute that `--simplify` moves past the ops after it, so that they keep its input's layout."""

    internal = True


class Stored(Elementwise, name="stored"):
    """Its input, written to memory in this shape and not folded into the kernels that read it."""

    internal, cost = True, 0

    def compute(self, at: Point, x: Element) -> Element:
        return x

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        return x

    def reference(self, result: TensorType, x: Data) -> Data:
        return x


class Pad(Op, name="pad"):
    """The input with `before` zeros before it and `after` zeros after it, in dimension `dim`."""

    role = Role.INDEXING
    dim: int
    before: Size
    after: Size

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        length = x.shape[checked_dim(self.dim, x.rank)] + sizes.total(need.sizes((self.before, self.after)))
        return x.with_shape(replaced(x.shape, self.dim, length))

    def reference(self, result: TensorType, x: Data) -> Data:
        padded = np.zeros(result.extents, x.dtype)
        padded[(slice(None),) * self.dim + (slice(self.before, self.before + x.shape[self.dim]),)] = x
        return padded

    def reads(self, index: Index, x: Input) -> list[Access]:
        at = index[self.dim] - self.before
        return [x.at(replaced(index, self.dim, at), at, x.type.shape[self.dim] - 1 - at)]

    def compute(self, at: Point, x: Element) -> Element:
        inside = [at.integer(guard) >= 0 for guard in at.reads[0].guards[len(at.access.guards) :]]
        return functools.reduce(operator.and_, inside).where(x, 0) if inside else x

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return permuted_along(self, self.dim, order, result, x)


class Concat(Op, name="concat"):
    """`a` and then `b` along dimension `dim`. More parts make a tree of these."""

    arity, role = 2, Role.ELEMENTWISE
    dim: int

    def infer(self, need: Constraints, a: TensorType, b: TensorType) -> TensorType:
        checked_dim(self.dim, a.rank)
        if a.rank != b.rank:
            raise Invalid(f"needs inputs of one rank, but they have ranks {a.rank} and {b.rank}")
        shape = [
            first + second if dim == self.dim else need.same(first, second, f"the sizes of dimension {dim}")
            for dim, (first, second) in enumerate(zip(a.shape, b.shape, strict=True))
        ]
        return TensorType(tuple(shape), common_dtype(a, b))

    def reference(self, result: TensorType, a: Data, b: Data) -> Data:
        return np.concatenate((a, b), self.dim)

    def reads(self, index: Index, a: Input, b: Input) -> list[Access]:
        beyond = index[self.dim] - a.type.shape[self.dim]
        return [a.at(index, -1 - beyond), b.at(replaced(index, self.dim, beyond), beyond)]

    def compute(self, at: Point, a: Element, b: Element) -> Element:
        if at.reads[0].is_void or at.reads[1].is_void:
            return b if at.reads[0].is_void else a
        return (at.integer(at.access.index[self.dim] - at.inputs[0].shape[self.dim]) < 0).where(a, b)

    def coordinates_used(self, index: Index) -> list[Size]:
        return [index[self.dim]]

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        return permuted_along(self, self.dim, order, result, x)
