"""Joins matmuls that share their left input, with the ops after them that differ only in a constant."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, convert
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


def merge(
    builder: OpBuilder, products: Sequence[Node], dominators: PostDominators
) -> list[tuple[Node, Array]]:
    """The slices that are to replace ops. There are none if merging would lose an epilogue."""
    builder.move_to(products[0])
    heads = list(products)
    left, matrices = builder.wrap(products[0].inputs[0]), [node.inputs[1] for node in products]
    # A GPU keeps each column in one piece, and so does PyTorch.
    columns = np.concatenate([_data(builder, matrix).T for matrix in matrices])
    widest = max((node.type.dtype for node in products), key=lambda dtype: dtype.itemsize)
    merged = builder.emit(Matmul(), left, _constant(builder, columns.T, matrices), dtype=widest)
    while step := _shared_step(builder, merged, heads):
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
    ops = (node.op for node in map(builder.graph.node, sources) if node)
    key = next((op.key for op in ops if isinstance(op, Weight)), None)
    return builder.constant(data, key and key.partition("#")[0] + "#merged")


def _sole_user(graph: Graph, node: Node) -> Node | None:
    uses = list(node.result.uses)
    results = uses[0].owner.results if len(uses) == 1 else ()
    return next(map(graph.node, results), None)


def _shared_step(builder: OpBuilder, merged: Array, heads: list[Node]) -> tuple[Array, list[Node]] | None:
    """The next op for all the columns. A head that is narrower than `merged` stands for its rounding."""
    users = [_sole_user(builder.graph, head) for head in heads]
    users = [
        user if user and user.type.shape == head.type.shape and user.type.device == merged.device else None
        for user, head in zip(users, heads, strict=True)
    ]
    for kind, neutral in _NEUTRAL.items():
        operands = [
            _row_operand(builder, user, head)
            if user and type(user.op) is kind and user.type.dtype is head.type.dtype is merged.dtype
            else None
            for user, head in zip(users, heads, strict=True)
        ]
        if given := [operand for operand in operands if operand]:
            dtypes = {DType.of(data.dtype) for data, _ in given}
            dtype = dtypes.pop() if len(dtypes) == 1 else merged.dtype
            parts = [
                np.broadcast_to(
                    convert(operand[0] if operand else np.array(neutral), dtype),
                    sizes.example(head.type.shape[-1]),
                )
                for operand, head in zip(operands, heads, strict=True)
            ]
            row = _constant(builder, np.concatenate(parts), [source for _, source in given])
            later = [
                user if user and operand else head
                for user, operand, head in zip(users, operands, heads, strict=True)
            ]
            return builder.emit(kind(), merged, row.cast(merged.dtype)), later
    ends = [
        user if user and isinstance(user.op, Cast) and head.type.dtype is merged.dtype else head
        for user, head in zip(users, heads, strict=True)
    ]
    dtypes = {end.type.dtype for end in ends}
    return (merged.cast(dtypes.pop()), ends) if len(dtypes) == 1 and merged.dtype not in dtypes else None


def _row_operand(builder: OpBuilder, user: Node, head: Node) -> tuple[Data, ir.Value] | None:
    """The other input, if that is a constant number or row, before any widening, and where it comes from."""
    graph, (first, second) = builder.graph, user.inputs
    if first != head.result and isinstance(user.op, Div):
        return None
    value = second if first == head.result else first
    tensor = graph.type_of(value)
    if tensor.dtype is not head.type.dtype or sizes.product(tensor.shape[:-1]) != 1:
        return None
    if (number := fill_value(builder, value)) is not None:
        return convert(np.array([number]), tensor.dtype), value
    while (node := graph.node(value)) and (isinstance(node.op, Reshape) or _widens(graph, node)):
        value = node.inputs[0]
    data = builder.data_of(value)
    return None if data is None or graph.type_of(value).device != user.type.device else (data.ravel(), value)


def _widens(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, Cast) and graph.type_of(node.inputs[0]).dtype.compute is node.type.dtype


def _end_of_epilogue(dominators: PostDominators, head: Node) -> Node | None:
    """The last op that its own kernel would compute, other than views and casts."""
    node, end = head, None
    while following := dominators.of(node):
        node, end = following, end if isinstance(following.op, View | Cast) else following
    return end
