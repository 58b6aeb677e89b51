"""Rules for ops that pick elements by index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.ops.indexing import CheckedIndex
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import promote
from devir.frontend.rules.registry import Call, Unsupported, rule
from devir.frontend.torch_internals import statically_known_true
from devir.runtime.dtypes import DType

DATA_DEPENDENT = "has a shape that depends on data, which cannot be compiled; mask with torch.where"


def _counting(builder: OpBuilder, shape: Sequence[Size], dim: int) -> Array:
    """The index in `dim`, ready to broadcast to `shape`."""
    return builder.iota([size if at == dim else 1 for at, size in enumerate(shape)], dim)


def along(dim: int, index: Array) -> list[Array]:
    """An index for each dimension: `index` in `dim`, and each element's own place in the others."""
    return [
        index if at == index.axis(dim) else _counting(index.builder, index.shape, at)
        for at in range(index.rank)
    ]


def is_mask(index: Array) -> bool:
    return index.dtype in (DType.bool, DType.uint8)


def side_by_side(x: Array, dims: Sequence[int]) -> tuple[list[int], int]:
    """An order in which the indexed `dims` are neighbours, and their place in it. As in NumPy, that is
    first if they were apart."""
    if dims[-1] - dims[0] < len(dims):
        return list(range(x.rank)), dims[0]
    return [*dims, *(dim for dim in range(x.rank) if dim not in dims)], 0


def by_dimension(indices: Sequence[Array | None]) -> dict[int, Array]:
    """Each index by the first dimension that it indexes."""
    given, dim = {}, 0
    for index in indices:
        if index is not None:
            given[dim] = index
        dim += index.rank if index is not None and is_mask(index) else 1
    return given


def dims_after(x: Array, given: Mapping[int, Array]) -> int:
    """How many dimensions follow those of the indices in `x[given]`."""
    dims = [dim + at for dim, index in given.items() for at in range(index.rank if is_mask(index) else 1)]
    return x.rank - len(dims) - side_by_side(x, dims)[1]


def without_masks(given: Mapping[int, Array], count: Size) -> dict[int, Array]:
    """Indices for the same elements, of which each mask must choose `count`."""
    indices: dict[int, Array] = {}
    for dim, index in given.items():
        indices.update(enumerate(_chosen(index, count) if is_mask(index) else [index], dim))
    return indices


def _chosen(mask: Array, count: Size) -> list[Array]:
    """For each of its dimensions, the indices of the `count` elements that `mask` chooses."""
    builder, flat = mask.builder, mask.cast(DType.bool).reshape(mask.type.numel)
    # One more place takes the elements that are not chosen, and any that are too many.
    places = builder.where(flat, (flat.cast(DType.int64).scan(0) - 1).minimum(count), count)
    positions = builder.full([count + 1], 0).scatter([places], builder.iota(flat.shape)).narrow(0, 0, count)
    message = "a mask chooses another number of elements than the tensors that are used with it have"
    positions = positions.checked(flat.cast(DType.int64).sum().eq(count), message=message)
    return [positions // sizes.product(mask.shape[dim + 1 :]) % size for dim, size in enumerate(mask.shape)]


def diagonal_of(x: Array, offset: int, a: int, b: int, length: Size) -> tuple[list[int], list[Array]]:
    """An order that has `a` and `b` last, and the diagonal's indices into them."""
    a, b, steps = x.axis(a), x.axis(b), x.builder.iota([length])
    order = [*(dim for dim in range(x.rank) if dim not in (a, b)), a, b]
    return order, [steps + max(-offset, 0), steps + max(offset, 0)]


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
    return (
        x.reshape(x.shape or [1]).gather(*along(dim, index.reshape(index.shape or [1]))).reshape(index.shape)
    )


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    """With a mask, the result's shape says how many elements that chooses, as tracing has found out."""
    given = by_dimension(indices)
    if any(map(is_mask, given.values())):
        given = without_masks(given, call.shape[-dims_after(x, given) - 1])
    order, first = side_by_side(x, list(given))
    return x.permute(order).gather(*given.values(), dim=first, wrap=True)


@rule("take")
def take(call: Call, x: Array, index: Array) -> Array:
    return x.reshape(x.type.numel).gather(index, wrap=True)


@rule("searchsorted")
def searchsorted(
    call: Call, edges: Array, x: Operand, _int32: bool, right: bool, side: str | None = None, *_: Any
) -> Array:
    """Counts the edges before each value, which needs them in no order. NaN comes after every number."""
    x = (
        x
        if isinstance(x, Array)
        else call.builder.full((), x, DType.float64 if isinstance(x, float) else None)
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
    checked = call.builder.emit(CheckedIndex(classes), index)
    return checked.unsqueeze(-1).eq(call.builder.iota([classes])).cast(call.dtype)


@rule("unfold", "unfold_copy")
def unfold(call: Call, x: Array, dim: int, length: Size, step: Size) -> Array:
    if not x.rank:
        return x.reshape(1).narrow(0, 0, length)
    dim = x.axis(dim)
    if isinstance(length, int) and isinstance(step, int) and length:
        windows = x.window(dim, length, step)
    else:
        starts, within = (_counting(call.builder, (call.shape[dim], length), at) for at in (0, 1))
        windows = x.gather(starts * step + within, dim=dim)
    return windows.permute([*(at for at in range(windows.rank) if at != dim + 1), dim + 1])


@rule("diagonal.default", "diagonal_copy")
def diagonal(call: Call, x: Array, offset: int, a: int, b: int) -> Array:
    order, indices = diagonal_of(x, offset, a, b, call.shape[-1])
    return x.permute(order).gather(*indices, dim=-2)


@rule("as_strided", "as_strided_copy")
def as_strided(
    call: Call, x: Array, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Array:
    example = call.examples[0]
    if not (example.is_contiguous() and statically_known_true(example.storage_offset() == 0)):
        raise Unsupported("reads the memory around a view, which cannot be compiled; call contiguous() first")
    position = call.builder.full(shape, 0 if offset is None else offset, DType.int64)
    for dim, stride in enumerate(strides):
        position = position + _counting(call.builder, shape, dim) * stride
    return x.reshape(sizes.product(x.shape)).gather(position)
