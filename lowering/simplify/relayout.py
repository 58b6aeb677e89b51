"""Moves a `relayout` past the op that reads it.

A convolution computes with the channels last. Moving its permute down until it meets the next
convolution's, which undoes it, keeps everything between them in that layout.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.views import Permute, Relayout, Reshape
from devir.dialect.symbolic import sizes
from devir.dialect.types import Shape
from devir.lowering.framework.rewrite import inputs_of

# A result in the inner layout, and the permutation that gives the op's own result.
Moved = tuple[Array, list[int]]


def sink_relayout(builder: OpBuilder, node: Node) -> Array | None:
    sources = (builder.graph.node(value) for value in node.inputs)
    order = next((source.op.dims for source in sources if source and isinstance(source.op, Relayout)), None)
    moved = None if order is None else _moved(builder, node, order)
    if moved is None:
        return None
    result, dims = moved
    return result if dims == sorted(dims) else builder.emit(Relayout(tuple(dims)), result)


def sink_transposes(builder: OpBuilder, node: Node) -> Array | None:
    """A pointwise op whose full-sized inputs are all transposed alike computes in their layout."""
    if not isinstance(node.op, Pointwise):
        return None
    graph = builder.graph
    sources = [graph.node(value) for value in node.inputs if graph.type_of(value).shape == node.type.shape]
    op = sources[0].op if sources and sources[0] else None
    if not isinstance(op, Permute) or op.dims[-1] == node.type.rank - 1:
        return None
    if not all(
        each and each.op == op and graph.type_of(each.inputs[0]).device == node.type.device
        for each in sources
    ):
        return None
    inputs = (_inner(x, op) for x in inputs_of(builder, node))
    return builder.emit(op, builder.emit(node.op, *inputs, dtype=node.type.dtype))


def _inner(x: Array, outer: Permute) -> Array:
    """What `outer` would turn into `x`, once that is broadcast."""
    source, rank = x.builder.graph.node(x.value), len(outer.dims)
    if source and source.op == outer:
        return x.builder.wrap(source.inputs[0])
    if not x.rank:
        return x
    return x.reshape((1,) * (rank - x.rank) + x.shape).permute(list(map(outer.dims.index, range(rank))))


def _moved(builder: OpBuilder, node: Node, order: tuple[int, ...]) -> Moved | None:
    op, inputs = node.op, inputs_of(builder, node)

    inner = functools.partial(_inner, outer=Relayout(order))
    if found := op.permuted(order, node.type, inputs[0].type):
        count = 1 if op.takes_positions else len(inputs)
        return builder.emit(
            found[0], *map(inner, inputs[:count]), *inputs[count:], dtype=node.type.dtype
        ), found[1]
    if isinstance(op, Permute):
        return inner(inputs[0]), [order[dim] for dim in op.dims]
    if isinstance(op, Reshape) and (layout := _reshaped_layout(inputs[0].shape, order, op.shape)) is not None:
        return inner(inputs[0]).reshape([op.shape[dim] for dim in layout]), list(
            map(layout.index, sorted(layout))
        )
    if isinstance(op, Reshape) and (last := _kept_dim(inputs[0].shape, order, op.shape)) is not None:
        # Elements move, as in a pixel shuffle, but the channels can stay last.
        layout = [*(dim for dim in range(node.type.rank) if dim != last), last]
        moved = inner(inputs[0]).permute(order).reshape(op.shape).permute(layout)
        return moved, list(map(layout.index, sorted(layout)))
    return None


def _kept_dim(source: Shape, order: Sequence[int], target: Shape) -> int | None:
    """The target's dimension that is the source's innermost in memory, if the reshape leaves that alone."""
    last = order.index(len(order) - 1)
    place = sizes.product(source[:last]), source[last]
    dims = (dim for dim, size in enumerate(target) if (sizes.product(target[:dim]), size) == place)
    return None if source[last] == 1 else next(dims, None)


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
