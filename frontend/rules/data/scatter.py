"""Rules for ops that write elements by index."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition.op import replaced
from devir.frontend.rules.data.indexing import (
    DATA_DEPENDENT,
    along,
    by_dimension,
    diagonal_of,
    dims_after,
    is_mask,
    side_by_side,
    without_masks,
)
from devir.frontend.rules.registry import Call, Unsupported, rule
from devir.runtime.dtypes import DType

_COMBINERS: dict[Any, str] = {
    None: "replace",
    **dict.fromkeys(["add", "sum", "mean"], "add"),
    **dict.fromkeys(["multiply", "prod"], "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


def _restored(x: Array, order: Sequence[int]) -> Array:
    """Undoes a permutation."""
    return x.permute(sorted(range(x.rank), key=order.__getitem__))


@rule("index_put", "_unsafe_index_put")
def index_put(
    call: Call, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool
) -> Array:
    values = values.cast(x.dtype)
    while values.shape[:1] == (1,):
        values = values.reshape(values.shape[1:])
    given = by_dimension(indices)
    if any(map(is_mask, given.values())):
        return _put_by_mask(call, x, given, values, accumulate)
    return _put(x, given, values, accumulate)


def _put(x: Array, given: Mapping[int, Array], values: Array, accumulate: bool) -> Array:
    order, first = side_by_side(x, list(given))
    combine = "add" if accumulate else "replace"
    return _restored(x.permute(order).scatter([*given.values()], values, first, True, combine), order)


def _put_by_mask(call: Call, x: Array, given: Mapping[int, Array], values: Array, accumulate: bool) -> Array:
    """How many elements a mask chooses depends on data, but the values or the other indices must agree."""
    after = dims_after(x, given)
    lengths = [index.shape[-1] for index in given.values() if index.rank and not is_mask(index)]
    lengths += values.shape[-after - 1 :][:1] if values.rank > after else ()
    count = next((length for length in lengths if length != 1), None)
    if count is not None:
        return _put(x, without_masks(given, count), values, accumulate)
    mask, *others = given.values()
    if others:
        raise Unsupported(DATA_DEPENDENT)
    if values.rank > after:
        at = values.rank - after - 1
        values = values.reshape(replaced(values.shape, at, *[1] * mask.rank))
    mask = mask.cast(DType.bool).reshape(mask.shape + (1,) * after)
    return call.builder.where(mask, x + values if accumulate else values, x)


@rule("masked_scatter")
def masked_scatter(call: Call, x: Array, mask: Array, source: Array) -> Array:
    chosen = mask.broadcast(call.shape).reshape(call.result.numel)
    # Position 0 is a dummy for the elements that are not chosen. Too short a source is out of range.
    positions = call.builder.where(chosen, chosen.cast(DType.int64).scan(0), 0)
    taken = source.reshape(source.type.numel).pad(0, 1, 0).gather(positions)
    return call.builder.where(mask, taken.reshape(call.shape), x)


def _reduced(
    x: Array, indices: Sequence[Array], dim: int, new: Array, how: str | None, keeps_old: bool
) -> Array:
    """`x` with `new` folded into it. Unless it `keeps_old`, an element that is written forgets its value."""
    combine = _COMBINERS[how]
    if not keeps_old:
        # Any of the new values can start a maximum or a minimum.
        start = {"add": 0, "mul": 1}.get(combine)
        x = x.scatter(indices, new if start is None else x.builder.full((), start, x.dtype), dim)
    x = x.scatter(indices, new, dim, combine=combine)
    if how != "mean":
        return x
    counts = x.builder.full(x.shape, int(keeps_old)).scatter(
        indices, x.builder.full((), 1), dim, combine="add"
    )
    return (x / counts.maximum(1) if x.dtype.is_float else x // counts.maximum(1)).cast(x.dtype)


@rule("scatter", "scatter_reduce")
def scatter(
    call: Call,
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    how: str | None = None,
    keeps_old: bool = True,
) -> Array:
    if index.type.numel == 0:
        return x
    index, new = index.reshape(index.shape or [1]), call.converted(source)
    for at in range(new.rank):
        new = new.narrow(at, 0, index.shape[at])
    return _reduced(x.reshape(x.shape or [1]), along(dim, index), 0, new, how, keeps_old).reshape(x.shape)


@rule("scatter_add")
def scatter_add(call: Call, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(call, x, dim, index, source, "add")


@rule("index_copy", "index_reduce")
def index_reduce(
    call: Call,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    how: str | None = None,
    keeps_old: bool = True,
) -> Array:
    old, index = x.reshape(x.shape or [1]), index.reshape(index.type.numel)
    new = source.reshape(replaced(old.shape, old.axis(dim), index.shape[0]))
    return _reduced(old, [index], dim, new, how, keeps_old).reshape(x.shape)


@rule("index_add")
def index_add(call: Call, x: Array, dim: int, index: Array, source: Array, alpha: Any) -> Array:
    return index_reduce(call, x, dim, index, source if alpha == 1 else source * call.converted(alpha), "add")


@rule("put")
def put(call: Call, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    flat, new = x.reshape(x.type.numel), source.reshape(index.shape)
    return flat.scatter([index], new, wrap=True, combine="add" if accumulate else "replace").reshape(x.shape)


@rule("embedding_renorm")
def embedding_renorm(call: Call, table: Array, index: Array, most: float, order: float) -> Array:
    rows = call.widened(table.gather(index, wrap=True))
    sizes = rows.abs()
    if math.isinf(order):
        norms = sizes.amax(-1) if order > 0 else sizes.amin(-1)
    else:
        norms = (sizes**order).sum(-1) ** (1 / order) if order else sizes.ne(0).cast(sizes.dtype).sum(-1)
    norms = norms.unsqueeze(-1)
    rows = call.builder.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return table.scatter([index], rows.cast(table.dtype), wrap=True)


@rule("histc")
def histogram(call: Call, x: Array, bins: int, low: Any, high: Any) -> Array:
    x, where = call.widened(x).reshape(x.type.numel), call.builder.where
    if low == high and x.shape != (0,):
        low, high = x.amin(), x.amax()
    low, high = call.widened(low), call.widened(high)
    low, high = (where(low.eq(high), end + margin, end) for end, margin in ((low, -1), (high, 1)))
    place = ((x - low) * bins / (high - low)).cast(DType.int64).minimum(bins - 1)
    place = where((x >= low) & (x <= high), place, bins)  # One more bin takes what is outside.
    counts = call.builder.full([bins + 1], 0).scatter([place], call.builder.full((), 1), combine="add")
    return counts.narrow(0, 0, bins).cast(call.dtype)


@rule("diagonal_scatter")
def diagonal_scatter(call: Call, x: Array, new: Array, offset: int, a: int, b: int) -> Array:
    order, indices = diagonal_of(x, offset, a, b, new.shape[-1])
    return _restored(x.permute(order).scatter(indices, new.cast(x.dtype), -2), order)
