"""The rule for `EmbeddingBag`."""

from __future__ import annotations

from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.ops.pointwise.conditions import Checked
from devir.dialect.ops.reductions import Amax
from devir.frontend.rules.registry import Call, rule

_MEAN, _MAX = 1, 2


@rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: Call, table: Array, index: Array, offsets: Array, *settings: Any) -> list[Array]:
    """The other results are for the gradient: each index's bag, the sizes, and the maxima's rows."""
    _by_frequency, mode, _sparse, scales, _has_end, padding = settings
    builder, count, bags = call.builder, index.shape[0], call.result[0].shape[0]
    before = offsets.pad(0, 1, 0).narrow(0, 0, offsets.shape[0])
    is_valid = (before <= offsets) & (offsets <= count) & (offsets.eq(0) | (builder.iota(offsets.shape) > 0))
    offsets = builder.emit(
        Checked("offsets must rise from 0 to at most the indices' count"), offsets, is_valid
    )
    starts = builder.full([count + 1], 0).scatter([offsets], builder.full((), 1), combine="add")
    bag = starts.narrow(0, 0, count).scan(0) - 1
    # One more bag takes the padding, and what follows a last offset.
    target = builder.where(index.eq(padding) | (bag < 0), bags, bag)

    def folded(start: Any, values: Array, combine: str) -> Array:
        empty = builder.full((bags + 1, *values.shape[1:]), start, values.dtype)
        return empty.scatter([target], values, combine=combine)

    rows, sizes = call.widened(table.gather(index)), folded(0, builder.full((count, 1), 1), "add")
    chosen = sizes
    if mode == _MAX:
        total = folded(Amax(()).identity(rows.dtype), rows, "maximum")
        places = builder.where(rows.eq(total.gather(target)), builder.iota((count, 1)), count)
        chosen = index.pad(0, 0, 1).gather(folded(count, places, "minimum"))
        total = builder.where(sizes.eq(0), 0, total)
    else:
        total = folded(0, rows if scales is None else rows * scales.unsqueeze(1), "add")
        total = total / sizes.maximum(1) if mode == _MEAN else total
    found = total, bag, sizes.select(1, 0), chosen if mode == _MAX else chosen.select(1, 0)
    return [
        each.narrow(0, 0, wanted.shape[0]).cast(wanted.dtype)
        for each, wanted in zip(found, call.result, strict=True)
    ]
