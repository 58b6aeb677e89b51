"""Arithmetic on shapes and strides, both in elements."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from devir.runtime.errors import ArgumentError

Sizes = tuple[int, ...]

MAX_RANK = 64  # NumPy's


class StridedView(NamedTuple):
    shape: Sizes
    strides: Sizes
    itemsize: int

    def span(self) -> tuple[int, int]:
        """In bytes: where its memory starts, from its first element, and how long it is. It is not empty."""
        first, last = extent(self.shape, self.strides)
        return first * self.itemsize, (last - first + 1) * self.itemsize


def check_shape(shape: Sizes, itemsize: int) -> None:
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"a tensor cannot have {len(shape)} dimensions; use at most {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ArgumentError(f"a tensor cannot have the shape {shape}; use sizes that are not negative")
    if math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise ArgumentError(f"a tensor of shape {shape} is too large to allocate; use smaller sizes")


def dense_strides(shape: Sizes) -> Sizes:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def is_dense(shape: Sizes, strides: Sizes) -> bool:
    dimensions = zip(shape, strides, dense_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in dimensions)


def extent(shape: Sizes, strides: Sizes) -> tuple[int, int]:
    """The lowest and highest offsets of the elements of a tensor that is not empty, from its first."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def reshaped(shape: Sizes, wanted: Sizes) -> Sizes:
    """`wanted` with its -1 worked out."""
    numel, known = math.prod(shape), -math.prod(wanted)
    sizes = wanted
    if wanted.count(-1) == 1 and known > 0:
        sizes = tuple(numel // known if size == -1 else size for size in wanted)
    if math.prod(sizes) != numel or any(size < 0 for size in sizes):
        raise ArgumentError(
            f"cannot reshape {shape} to {wanted}; give sizes whose product is {numel}, or use resize"
        )
    return sizes


def sliced(shape: Sizes, strides: Sizes, index: Any) -> tuple[Sizes, Sizes, int]:
    """The shape, strides and added offset of the view that NumPy's basic indexing selects."""
    view: list[tuple[int, int]] = []
    offset = dim = 0
    for entry in _one_entry_per_dimension(index, len(shape)):
        if entry is None:
            view.append((1, shape[dim] * strides[dim] if dim < len(shape) else 1))
            continue
        size, stride = shape[dim], strides[dim]
        if isinstance(entry, slice):
            taken = _range(entry, size)
            view.append((len(taken), stride * taken.step if len(taken) > 1 else stride))
            offset += max(taken.start, 0) * stride
        elif -size <= entry < size:
            offset += int(entry) % size * stride
        else:
            raise OutOfRangeError(f"index {entry} is out of range for dimension {dim}, of size {size}")
        dim += 1
    check_shape(sizes := tuple(size for size, _ in view), 1)
    return sizes, tuple(stride for _, stride in view), offset


class OutOfRangeError(ArgumentError, IndexError):
    """Also an IndexError, which is what ends iteration over a tensor."""


def _one_entry_per_dimension(index: Any, rank: int) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        is_integer = isinstance(entry, numbers.Integral) and not isinstance(entry, bool)
        if not (is_integer or isinstance(entry, slice) or entry is None or entry is ...):
            raise ArgumentError(
                f"cannot index a tensor with a {type(entry).__name__}; use integers, slices, None and '...'"
            )
    if ... not in entries:
        entries.append(...)
    spare = rank - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or entries.count(...) > 1:
        raise ArgumentError(
            f"the index {index!r} does not fit a tensor of rank {rank}; "
            "use at most one entry for each dimension, and at most one '...'"
        )
    position = entries.index(...)
    return entries[:position] + [slice(None)] * spare + entries[position + 1 :]


def _range(entry: slice, size: int) -> range:
    try:
        return range(*entry.indices(size))
    except (TypeError, ValueError):
        raise ArgumentError(f"{entry} is not valid; use integer bounds and a step that is not 0") from None
