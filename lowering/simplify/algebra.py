"""Identities that give the same values with less work. The op and its inputs are on one device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import convert
from devir.dialect.definition.op import Op
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops import creation, views
from devir.dialect.ops.pointwise import arithmetic, conversions
from devir.lowering.framework.rewrite import Rule, inputs_of
from devir.lowering.simplify.relayout import sink_relayout, sink_transposes


def _producer(builder: OpBuilder, node: Node, kind: type[Op]) -> Node | None:
    """The op of `kind` that makes the first input, if it too reads from this device."""
    source = builder.graph.node(node.inputs[0]) if node.inputs else None
    if source is None or not isinstance(source.op, kind):
        return None
    devices = {
        builder.graph.type_of(value).device for value in source.inputs if not builder.graph.is_scalar(value)
    }
    return source if devices <= {node.type.device} else None


def fill_value(builder: OpBuilder, value: ir.Value) -> Any:
    """The number that fills a tensor, if that is known."""
    node = builder.graph.node(value)
    if node and isinstance(node.op, creation.Constant) and node.op.value.size == 1:
        return node.op.value.item()
    known = builder.graph.constant(node.inputs[0]) if node and isinstance(node.op, creation.Full) else None
    return None if node is None or known is None else convert(known, node.type.dtype).item()


def _empty(builder: OpBuilder, node: Node) -> Array | None:
    if 0 in node.type.shape and not isinstance(node.op, creation.Full):
        return builder.full(node.type.shape, 0, node.type.dtype)
    return None


def _identity(builder: OpBuilder, node: Node) -> Array | None:
    op, inputs = node.op, inputs_of(builder, node)
    if isinstance(op, views.Concat):
        return next((x for x in inputs if x.shape == node.type.shape), None)
    if isinstance(op, views.Stored):
        # Only a view that moves elements would be read in place from another layout.
        source = _producer(builder, node, views.Reshape) or node
        viewed = builder.graph.node(source.inputs[0])
        return None if viewed and isinstance(viewed.op, views.View | views.Pad | views.Concat) else inputs[0]
    if isinstance(op, views.Permute):
        return inputs[0] if list(op.dims) == sorted(op.dims) else None
    if isinstance(op, views.Reshape | views.Broadcast | conversions.Cast) or (
        isinstance(op, views.Slice) and (op.start, op.step) == (0, 1)
    ):
        return inputs[0] if inputs[0].type == node.type else None
    return None


def _merged_views(builder: OpBuilder, node: Node) -> Array | None:
    op = node.op
    if not isinstance(op, views.View):
        return None
    if fill := _producer(builder, node, creation.Full):
        return builder.full(node.type.shape, builder.wrap(fill.inputs[0]), node.type.dtype)
    source = _producer(builder, node, type(op))
    if source is None or isinstance(source.op, views.Relayout):
        return None
    (x,) = inputs_of(builder, source)
    if isinstance(op, views.Permute) and isinstance(source.op, views.Permute):
        return builder.emit(type(op)(tuple(source.op.dims[dim] for dim in op.dims)), x)
    return builder.emit(op, x) if isinstance(op, views.Reshape | views.Broadcast) else None


# The exponents for which PyTorch, too, does not call `pow`.
_POWERS: dict[float, Callable[[Array], Array]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _small_power(builder: OpBuilder, node: Node) -> Array | None:
    if not isinstance(node.op, arithmetic.Pow):
        return None
    base, exponent = inputs_of(builder, node)
    known = fill_value(builder, exponent.value)
    if known not in _POWERS or exponent.rank or (known < 0 and not node.type.dtype.is_float):
        return None
    return _POWERS[known](base.cast(node.type.dtype.compute)).cast(node.type.dtype)


def _neutral_operand(builder: OpBuilder, node: Node) -> Array | None:
    op, dtype = node.op, node.type.dtype
    if type(op) not in (arithmetic.Add, arithmetic.Mul, arithmetic.Div):
        return None
    inputs = inputs_of(builder, node)
    for x, other in [inputs] if isinstance(op, arithmetic.Div) else [inputs, inputs[::-1]]:
        known = fill_value(builder, other.value)
        if isinstance(op, arithmetic.Add):  # -0.0 + 0.0 is 0.0
            neutral = known == 0 and (not dtype.is_float or math.copysign(1, known) < 0)
        else:
            neutral = known == 1
        if neutral and x.type == node.type:
            return x
    return None


RULES: tuple[Rule, ...] = (
    _empty,
    _identity,
    _merged_views,
    _small_power,
    _neutral_operand,
    sink_relayout,
    sink_transposes,
)
