"""Recognizes a product whose matrices are chosen from a weight by index, as in a mixture of experts."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.graph import Node
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.quantized.weights import Dequantize
from devir.dialect.ops.views import Permute


def gather_of(matrices: Array) -> Node | None:
    """The op that gathers `matrices` from a weight."""
    builder = matrices.builder
    node = builder.graph.node(matrices.value)
    if node is None or node.op != Gather(0):
        return None
    table, index = map(builder.wrap, node.inputs)
    return node if (table.rank, index.rank) == (3, 1) and builder.data_of(table.value) is not None else None


def gathered_matrices(matrices: Array) -> tuple[Array, Array] | None:
    """The matrices that `matrices` are gathered from, and their places among those, which are in range."""
    builder = matrices.builder
    if gather := gather_of(matrices):
        table, index = map(builder.wrap, gather.inputs)
        return table, builder.iota(table.shape[:1]).gather(index)
    node = builder.graph.node(matrices.value)
    if node is None or not (isinstance(node.op, Dequantize) or node.op == Permute((0, 2, 1))):
        return None
    found = gathered_matrices(builder.wrap(node.inputs[0]))
    return found and (builder.emit(node.op, found[0], dtype=node.type.dtype), found[1])
