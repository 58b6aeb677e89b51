"""The indices of attention, which its kernels on all devices share."""

from __future__ import annotations

from collections.abc import Iterable

from devir.dialect.definition.access import Access, broadcast_index, unflatten
from devir.dialect.ops.attention import Attention
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion


class AttentionIndices:
    """Its counters, and the elements of its inputs and of the fusion's first result that they lead to.

    The last batch dimensions, over which keys and values do not change, count as more rows. The rows of one
    `query` are neighbours.
    """

    def __init__(self, fusion: Fusion) -> None:
        anchor = fusion.anchor
        assert anchor is not None and isinstance(anchor.op, Attention)
        self.op, self.dtype = anchor.op, anchor.type.dtype
        *batch, queries, breadth = anchor.type.shape
        _, k, v, *_ = shapes = [fusion.graph.type_of(value).shape for value in anchor.inputs]
        varying = [
            at
            for shape in (k, v)
            for at, size in enumerate(shape[:-2], len(batch) + 2 - len(shape))
            if size != 1
        ]
        own = max(varying, default=-1) + 1
        self.batch = Counter("batch", sizes.product(batch[:own]))
        self.row = Counter("row", sizes.product(batch[own:]) * queries)
        self.key, self.d, self.e = Counter("key", k[-2]), Counter("d", k[-1]), Counter("e", breadth)
        self.query, *sharing = unflatten(self.row.expr, (queries, *batch[own:]))
        outer = (*unflatten(self.batch.expr, tuple(batch[:own])), *sharing)
        key, d, e = self.key.expr, self.d.expr, self.e.expr
        inner = [(self.query, d), (key, d), (key, e)] + [(self.query, key)] * (len(shapes) - 3)
        self.q, self.k, self.v, *self.masks = (
            Access(value, broadcast_index((*outer, *index), shape))
            for value, index, shape in zip(anchor.inputs, inner, shapes, strict=True)
        )
        self.root = fusion.root_access((*outer, self.query, e))

    @property
    def skips_by_mask(self) -> bool:
        return bool(self.masks) and self.op.skips_hidden_keys

    def masked(self, scores: Value, masks: Iterable[Value]) -> Value:
        return self.op.masked(scores, *masks, where=Value.where)

    def normalizer(self, emitter: Emitter, total: Value) -> Value:
        """What a query's weighted sums are multiplied by, given the total of its weights."""
        unseeing = (emitter.integer(self.key.extent) > 0).where(total.like(self.op.unseeing), 0.0)
        return total.eq(0).where(unseeing, 1 / total)
