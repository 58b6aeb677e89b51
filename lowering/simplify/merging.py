"""Joins matmuls that share their left input, with the ops after them that differ only in a constant."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, convert, memory_of
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.pointwise.arithmetic import Add, Div, Mul
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Reshape, View
from devir.dialect.symbolic import sizes
from devir.lowering.fusion.dominators import PostDominators
from devir.lowering.simplify.algebra import fill_value
from devir.runtime.dtypes import DType

# With these, an op leaves the columns of the products that lack it as they are.
_NEUTRAL = {Add: -0.0, Mul: 1.0, Div: 1.0}

# The merged result so far, and the op that each of its slices stands for.
Step = tuple[Array, list[Node]]


class _Row(NamedTuple):
    """The constant input of `user`, before any widening."""

    user: Node
    data: Data
    source: ir.Value


class Joins:
    """Joins matrices once, however many functions have them. `parts` has each weight as a slice of that."""

    def __init__(self) -> None:
        # Each with its parts, so that no other matrix can come to lie in their memory.
        self._joined: dict[Hashable, tuple[Data, list[Data]]] = {}
        self.parts: dict[str, Data] = {}

    def of(self, builder: OpBuilder, matrices: Sequence[ir.Value], rows: Callable[[Data], Data]) -> Data:
        """`rows` gives a matrix in the form in which rows are joined, and back."""
        parts = [rows(_data(builder, matrix)) for matrix in matrices]
        if (key := tuple(map(memory_of, parts))) not in self._joined:
            self._joined[key] = np.concatenate(parts), parts
        joined, _ = self._joined[key]
        slices = np.split(joined, np.cumsum([len(part) for part in parts[:-1]]))
        for node, part in zip(map(builder.graph.node, matrices), slices, strict=True):
            if node and isinstance(node.op, Weight):
                self.parts[node.op.key] = rows(part)
        return rows(joined)


def merge(
    builder: OpBuilder, products: Sequence[Node], dominators: PostDominators, joins: Joins
) -> list[tuple[Node, Array]]:
    """The slices that are to replace ops. There are none if merging would lose an epilogue."""
    builder.move_to(products[0])
    heads = list(products)
    left, matrices = builder.wrap(products[0].inputs[0]), [node.inputs[1] for node in products]
    op = products[0].op
    # A GPU keeps each column in one piece, and so does PyTorch. A quantized weight has them as its rows.
    joined = joins.of(builder, matrices, np.transpose if isinstance(op, Matmul) else np.asarray)
    widest = max((node.type.dtype for node in products), key=lambda dtype: dtype.itemsize)
    merged = builder.emit(op, left, _constant(builder, joined, matrices), dtype=widest)
    while step := _shared_arithmetic(merged, heads) or _shared_cast(merged, heads):
        merged, heads = step
    ends = [_end_of_epilogue(dominators, head) for head in heads]
    is_gate = len(heads) == 2 and ends[0] is ends[1] and heads[0].type.shape == heads[1].type.shape
    if any(ends) and not is_gate:
        return []
    starts = itertools.accumulate((head.type.shape[-1] for head in heads), initial=0)
    return [
        (head, merged.narrow(-1, start, head.type.shape[-1]).cast(head.type.dtype))
        for head, start in zip(heads, starts, strict=False)
    ]


def _data(builder: OpBuilder, value: ir.Value) -> Data:
    data = builder.data_of(value)
    assert data is not None
    return data


def _constant(builder: OpBuilder, data: Data, sources: Sequence[ir.Value]) -> Array:
    """Equal data gets one key, so entries and repeated layers share it."""
    return builder.constant(data, builder.derived_key(sources, "merged"))


def _next_op(graph: Graph, head: Node, merged: Array) -> Node | None:
    """Its one use, if `merged` can take its place there. A narrower head still has to be rounded."""
    uses = list(head.result.uses)
    user = next(map(graph.node, uses[0].owner.results), None) if len(uses) == 1 else None
    if user is None or head.type.dtype is not merged.dtype:
        return None
    return user if (user.type.shape, user.type.device) == (head.type.shape, merged.device) else None


def _shared_cast(merged: Array, heads: list[Node]) -> Step | None:
    users = [_next_op(merged.builder.graph, head, merged) for head in heads]
    ends = [
        user if user and isinstance(user.op, Cast) else head for user, head in zip(users, heads, strict=True)
    ]
    dtypes = {end.type.dtype for end in ends}
    return (merged.cast(dtypes.pop()), ends) if len(dtypes) == 1 and merged.dtype not in dtypes else None


def _shared_arithmetic(merged: Array, heads: list[Node]) -> Step | None:
    builder, wide = merged.builder, merged.dtype.compute
    users = [_next_op(builder.graph, head, merged) for head in heads]
    for kind, neutral in _NEUTRAL.items():
        rows = {
            head: row
            for head, user in zip(heads, users, strict=True)
            if user and type(user.op) is kind and (row := _row_operand(builder, user, head))
        }
        if not rows:
            continue
        dtypes = {DType.of(row.data.dtype) for row in rows.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else wide
        parts = [
            np.resize(
                convert(rows[head].data if head in rows else np.array(neutral), dtype),
                sizes.example(head.type.shape[-1]),
            )
            for head in heads
        ]
        joined = _constant(builder, np.concatenate(parts), [row.source for row in rows.values()])
        result = builder.emit(kind(), merged.cast(wide), joined.cast(wide)).cast(merged.dtype)
        return result, [rows[head].user if head in rows else head for head in heads]
    return None


def _row_operand(builder: OpBuilder, user: Node, head: Node) -> _Row | None:
    """The other input, if that is a constant number or row."""
    graph, (first, second) = builder.graph, user.inputs
    value = second if first == head.result else first
    tensor, dtype = graph.type_of(value), head.type.dtype
    if user.type.dtype is not dtype or (first != head.result and isinstance(user.op, Div)):
        return None
    if tensor.dtype not in (dtype, dtype.compute) or sizes.product(tensor.shape[:-1]) != 1:
        return None
    if (number := fill_value(builder, value)) is not None:
        return _Row(user, convert(np.array(number), tensor.dtype), value)
    while (node := graph.node(value)) and (isinstance(node.op, Reshape) or _widens(graph, node)):
        value = node.inputs[0]
    data = builder.data_of(value)
    return (
        None if data is None or graph.type_of(value).device != user.type.device else _Row(user, data, value)
    )


def _widens(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, Cast) and graph.type_of(node.inputs[0]).dtype.compute is node.type.dtype


def _end_of_epilogue(dominators: PostDominators, head: Node) -> Node | None:
    """The last op that its own kernel would compute, other than views and casts."""
    node, end = head, None
    while following := dominators.of(node):
        node, end = following, end if isinstance(following.op, View | Cast) else following
    return end
