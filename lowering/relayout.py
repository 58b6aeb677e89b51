"""Moves a `relayout` past the op that reads it.

A convolution computes with the channels last. Moving its permute down until it meets the next
convolution's, which undoes it, keeps everything between them in that layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from devir.dialect import sizes
from devir.dialect.array import Array
from devir.dialect.graph import Node
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.pointwise import Pointwise
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Concat, Flip, Pad, Permute, Relayout, Reshape, Slice, Window
from devir.dialect.types import Shape
from devir.dialect.writer import Writer
from devir.lowering.rewriting import inputs_of

# A result in the inner layout, and the permutation that gives the op's own result.
Moved = tuple[Array, list[int]]


def sink_relayout(writer: Writer, node: Node) -> Array | None:
    sources = (writer.graph.node(value) for value in node.inputs)
    order = next((source.op.dims for source in sources if source and isinstance(source.op, Relayout)), None)
    moved = None if order is None else _moved(writer, node, order)
    if moved is None:
        return None
    result, dims = moved
    return result if dims == sorted(dims) else writer.emit(Relayout(tuple(dims)), result)


def _moved(writer: Writer, node: Node, order: tuple[int, ...]) -> Moved | None:
    op, inputs = node.op, inputs_of(writer, node)

    def inner(x: Array) -> Array:
        source = writer.graph.node(x.value)
        if source and source.op == Relayout(order):
            return writer.wrap(source.inputs[0])
        full_rank = x.reshape((1,) * (len(order) - x.rank) + x.shape) if x.rank else None
        return x if full_rank is None else full_rank.permute([order.index(dim) for dim in range(len(order))])

    if isinstance(op, Pointwise) and node.type.rank == len(order):
        return writer.emit(op, *map(inner, inputs), dtype=node.type.dtype), list(order)
    if isinstance(op, Permute):
        return inner(inputs[0]), [order[dim] for dim in op.dims]
    if isinstance(op, Concat | Pad | Slice):
        return writer.emit(replace(op, dim=order[op.dim]), *map(inner, inputs)), list(order)
    if isinstance(op, Gather | Window) and inputs[0].rank == len(order):
        split, added = order[op.dim], node.type.rank - len(order)
        dims = [dim + added * (dim > split) for dim in order]
        dims[op.dim : op.dim + 1] = range(split, split + added + 1)
        return writer.emit(replace(op, dim=split), inner(inputs[0]), *inputs[1:]), dims
    if isinstance(op, Flip | Reduction):
        targets = tuple(sorted(order[dim] for dim in op.dims))
        kept = sorted(dim for dim in order if node.type.rank == len(order) or dim not in targets)
        return writer.emit(replace(op, dims=targets), inner(inputs[0])), [
            kept.index(d) for d in order if d in kept
        ]
    if isinstance(op, Reshape) and (layout := _reshaped_layout(inputs[0].shape, order, op.shape)) is not None:
        return inner(inputs[0]).reshape([op.shape[dim] for dim in layout]), list(
            map(layout.index, sorted(layout))
        )
    return None


def _reshaped_layout(source: Shape, order: Sequence[int], target: Shape) -> list[int] | None:
    """The target's dimensions from outermost to innermost in memory, if the reshape moves no element."""
    sources, targets = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (source, target))
    in_memory = sorted(sources, key=order.__getitem__)
    runs: list[tuple[int, list[int]]] = []
    while sources:
        pairs = ((a, b) for a in range(1, len(sources) + 1) for b in range(1, len(targets) + 1))
        sized = ((a, b) for a, b in pairs if _count(source, sources[:a]) == _count(target, targets[:b]))
        taken, given = next(sized, (0, 0))
        start = in_memory.index(sources[0])
        if not taken or in_memory[start : start + taken] != sources[:taken]:
            return None
        runs.append((start, targets[:given]))
        sources, targets = sources[taken:], targets[given:]
    ones = [dim for dim, size in enumerate(target) if size == 1]
    return None if targets else ones + [dim for _, run in sorted(runs) for dim in run]


def _count(shape: Shape, dims: Sequence[int]) -> sizes.Size:
    return sizes.product(shape[dim] for dim in dims)
