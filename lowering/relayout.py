"""Moves a `relayout` past the op that reads it.

A convolution computes with the channels last. Moving its permute down until it meets the next
convolution's, which undoes it, keeps everything between them in that layout.
"""

from __future__ import annotations

from dataclasses import replace

from devir.dialect.array import Array
from devir.dialect.graph import Node
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.pointwise import Pointwise
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Concat, Flip, Pad, Relayout, Slice, Window
from devir.dialect.writer import Writer
from devir.lowering.rewriting import inputs_of


def sink_relayout(writer: Writer, node: Node) -> Array | None:
    sources = (writer.graph.node(value) for value in node.inputs)
    order = next((source.op.dims for source in sources if source and isinstance(source.op, Relayout)), None)
    if order is None:
        return None
    op, inputs = node.op, inputs_of(writer, node)

    def inner(x: Array) -> Array:
        if x.rank == 0:
            return x
        return x.reshape((1,) * (len(order) - x.rank) + x.shape).permute(map_back)

    map_back = [order.index(dim) for dim in range(len(order))]
    if isinstance(op, Pointwise) and node.type.rank == len(order):
        result, dims = writer.emit(op, *map(inner, inputs), dtype=node.type.dtype), list(order)
    elif isinstance(op, Concat | Pad | Slice):
        result, dims = writer.emit(replace(op, dim=order[op.dim]), *map(inner, inputs)), list(order)
    elif isinstance(op, Gather) and inputs[0].rank == len(order) and inputs[1].rank == 1:
        result, dims = writer.emit(Gather(order[op.dim]), inner(inputs[0]), inputs[1]), list(order)
    elif isinstance(op, Window):
        split = order[op.dim]
        result = writer.emit(replace(op, dim=split), inner(inputs[0]))
        dims = [dim + (dim > split) for dim in order]
        dims.insert(op.dim + 1, split + 1)
    elif isinstance(op, Flip | Reduction):
        moved = tuple(sorted(order[dim] for dim in op.dims))
        result = writer.emit(replace(op, dims=moved), inner(inputs[0]))
        kept = sorted(dim for dim in order if result.rank == len(order) or dim not in moved)
        dims = [kept.index(dim) for dim in order if dim in kept]
    else:
        return None
    return result if dims == sorted(dims) else writer.emit(Relayout(tuple(dims)), result)
