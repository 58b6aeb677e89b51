"""Finds the heads of an attention whose keys and values are repeats, so that they share one pass."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.access import Access, counting
from devir.dialect.definition.op import replaced
from devir.dialect.graph import Node
from devir.dialect.ops.attention import Attention
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.framework.rewrite import inputs_of

_MAX_GROUP = 128


def with_grouped_heads(builder: OpBuilder, node: Node) -> Array | None:
    """The same op with its heads in two dimensions. The keys and values broadcast over the second."""
    if not isinstance(node.op, Attention) or node.type.rank < 3:
        return None
    inputs, heads = inputs_of(builder, node), node.type.shape[-3]
    if not isinstance(heads, int) or any(x.shape[-3:-2] != (heads,) for x in inputs[:3]):
        return None
    divisors = (size for size in range(min(heads, _MAX_GROUP), 1, -1) if heads % size == 0)
    group = next((size for size in divisors if all(_repeats(x, size) for x in inputs[1:3])), None)
    if group is None:
        return None

    def split(x: Array) -> Array:
        if x.rank < 3:
            return x
        parts = (1, 1) if x.shape[-3] == 1 else (heads // group, group)
        return x.reshape(replaced(x.shape, x.rank - 3, *parts))

    q, k, v, *masks = map(split, inputs)
    return builder.emit(node.op, q, k[..., :1, :, :], v[..., :1, :, :], *masks).reshape(node.type.shape)


def _repeats(x: Array, group: int) -> bool:
    """Whether it is a view in which each `group` neighbouring heads are the same elements."""
    outer, inner = Counter("outer", x.shape[-3] // group), Counter("inner", group)
    index = replaced(counting("i", x.shape), x.rank - 3, outer.expr * group + inner.expr)
    *_, stored = x.builder.graph.view_chain(Access(x.value, index))
    return inner not in stored.counters()
