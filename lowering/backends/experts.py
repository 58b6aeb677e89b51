"""Recognizes a product whose matrices are chosen from a weight by index, as in a mixture of experts."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.ops.indexing import Gather


def gathered_matrices(matrices: Array) -> tuple[Array, Array] | None:
    """The weight that `matrices` are gathered from, and their places in it, which are in range."""
    builder = matrices.builder
    node = builder.graph.node(matrices.value)
    if node is None or node.op != Gather(0):
        return None
    table, index = map(builder.wrap, node.inputs)
    if (table.rank, index.rank) != (3, 1) or builder.data_of(table.value) is None:
        return None
    return table, builder.iota(table.shape[:1]).gather(index)
