"""Rules for ops that pick elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from devir.dialect import sizes
from devir.dialect.array import Array, Operand
from devir.dialect.ops.indexing import CheckedIndex
from devir.dialect.sizes import Size
from devir.dialect.types import promote
from devir.frontend.rules.registry import Call, Unsupported, rule
from devir.runtime.dtypes import DType


def _counting(call: Call, shape: Sequence[Size], dim: int) -> Array:
    """The index in `dim`, ready to broadcast to `shape`."""
    return call.writer.iota([size if at == dim else 1 for at, size in enumerate(shape)], dim)


def _is_mask(index: Array) -> bool:
    return index.dtype in (DType.bool, DType.uint8)


@rule("embedding")
def embedding(call: Call, table: Array, index: Array, *_: Any) -> Array:
    return table.gather(index)


@rule("index_select.default")
def index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    return x.reshape(x.shape or [1]).gather(index, dim=dim).reshape(call.shape)


@rule("gather.default")
def gather(call: Call, x: Array, dim: int, index: Array, *_: Any) -> Array:
    if index.type.numel == 0:
        return call.filled(call.shape, 0)
    x, spread = x.reshape(x.shape or [1]), index.reshape(index.shape or [1])
    indices = [spread if at == x.axis(dim) else _counting(call, spread.shape, at) for at in range(x.rank)]
    return x.gather(*indices).reshape(index.shape)


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(map(_is_mask, given.values())):
        raise Unsupported("has a shape that depends on data, which cannot be compiled; mask with torch.where")
    first = min(given)
    if max(given) - first >= len(given):  # Indices that are not side by side put their dimensions first.
        x, first = x.permute([*given, *(dim for dim in range(x.rank) if dim not in given)]), 0
    return x.gather(*given.values(), dim=first, wrap=True)


@rule("take")
def take(call: Call, x: Array, index: Array) -> Array:
    return x.reshape(x.type.numel).gather(index, wrap=True)


@rule("index_put", "_unsafe_index_put")
def index_put(
    call: Call, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool
) -> Array:
    mask = indices[-1]
    if mask is None or not _is_mask(mask) or any(each is not None for each in indices[:-1]):
        return NotImplemented
    after = x.rank - mask.rank - len(indices) + 1
    # Values that differ from one chosen element to the next would need the count of those.
    if any(size != 1 for size in values.shape[: max(values.rank - after, 0)]):
        return NotImplemented
    values = values.reshape(values.shape[max(values.rank - after, 0) :]).cast(x.dtype)
    mask = mask.cast(DType.bool).reshape(mask.shape + (1,) * after)
    return call.writer.where(mask, x + values if accumulate else values, x)


@rule("searchsorted")
def searchsorted(
    call: Call, edges: Array, x: Operand, _int32: bool, right: bool, side: str | None = None, *_: Any
) -> Array:
    """Counts the edges before each value, which needs them in no order. NaN comes after every number."""
    x = (
        x
        if isinstance(x, Array)
        else call.writer.full((), x, DType.float64 if isinstance(x, float) else None)
    )
    common = promote([edges.type, x.type])
    x, edges = x.cast(common).unsqueeze(-1), edges.cast(common)
    edges = edges.unsqueeze(-2) if edges.rank > 1 else edges
    is_before = (edges <= x if right or side == "right" else edges < x) | x.ne(x)
    return is_before.sum(-1).cast(call.dtype)


@rule("bucketize")
def bucketize(call: Call, x: Operand, edges: Array, int32: bool, right: bool) -> Array:
    return searchsorted(call, edges, x, int32, right)


@rule("one_hot")
def one_hot(call: Call, index: Array, classes: Size) -> Array:
    checked = call.writer.emit(CheckedIndex(classes), index)
    return checked.unsqueeze(-1).eq(call.writer.iota([classes])).cast(call.dtype)


@rule("unfold", "unfold_copy")
def unfold(call: Call, x: Array, dim: int, length: Size, step: Size) -> Array:
    if not x.rank:
        return x.reshape(1).narrow(0, 0, length)
    dim = x.axis(dim)
    shape = call.shape[dim], length
    windows = x.gather(_counting(call, shape, 0) * step + _counting(call, shape, 1), dim=dim)
    return windows.permute([*(at for at in range(windows.rank) if at != dim + 1), dim + 1])


@rule("diagonal.default", "diagonal_copy")
def diagonal(call: Call, x: Array, offset: int, a: int, b: int) -> Array:
    a, b = x.axis(a), x.axis(b)
    x = x.permute([*(dim for dim in range(x.rank) if dim not in (a, b)), a, b])
    steps = call.writer.iota(call.shape[-1:])
    return x.gather(steps + max(-offset, 0), steps + max(offset, 0), dim=-2)


@rule("as_strided", "as_strided_copy")
def as_strided(
    call: Call, x: Array, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Array:
    example = call.examples[0]
    if not (
        example.is_contiguous()
        and torch.fx.experimental.symbolic_shapes.statically_known_true(example.storage_offset() == 0)
    ):
        raise Unsupported("reads the memory around a view, which cannot be compiled; call contiguous() first")
    position = call.writer.full(shape, offset or 0, DType.int64)
    for dim, stride in enumerate(strides):
        position = position + _counting(call, shape, dim) * stride
    return x.reshape(sizes.product(x.shape)).gather(position)
