"""Finds the tensors that are never negative, as a ReLU's result is. Rounding one needs no sign bit."""

from __future__ import annotations

import math

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Full
from devir.dialect.ops.pointwise.arithmetic import Abs, Add, Maximum, Minimum, Mul, Relu
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.pointwise.functions import Exp, Sigmoid
from devir.dialect.ops.reductions import Amax, Sum
from devir.dialect.ops.views import Concat, Pad, Stored, View

_UNSIGNED = Relu | Abs | Exp | Sigmoid
_UNSIGNED_IF_ITS_INPUTS_ARE = View | Pad | Concat | Stored | Cast | Amax | Sum | Add | Mul | Minimum | Maximum


def is_unsigned(x: Array) -> bool:
    """Whether no finite element can be negative. That allows the -inf with which max pooling pads."""
    builder, pending, seen = x.builder, [x.value], set[ir.Value]()
    while pending:
        value = pending.pop()
        if value in seen or _is_unsigned_constant(builder, value) or _fill_of(builder, value) == -math.inf:
            continue
        seen.add(value)
        node = builder.graph.node(value)
        # Integers could wrap around.
        if node is None or not node.type.dtype.is_float:
            return False
        if not _drops_signs(builder, node):
            if not isinstance(node.op, _UNSIGNED_IF_ITS_INPUTS_ARE):
                return False
            pending += node.inputs
    return True


def _drops_signs(builder: OpBuilder, node: Node) -> bool:
    is_clamp = isinstance(node.op, Maximum) and any(
        _is_unsigned_constant(builder, each) for each in node.inputs
    )
    return is_clamp or isinstance(node.op, _UNSIGNED)


def _is_unsigned_constant(builder: OpBuilder, value: ir.Value) -> bool:
    if (data := builder.data_of(value)) is not None:
        return bool((data >= 0).all())
    fill = _fill_of(builder, value)
    return fill is not None and fill >= 0


def _fill_of(builder: OpBuilder, value: ir.Value) -> float | None:
    """Of a scalar that is known, or of a floating-point tensor that is filled with one."""
    node = builder.graph.node(value)
    is_filled = node is not None and isinstance(node.op, Full) and node.type.dtype.is_float
    return builder.graph.constant(node.inputs[0] if node and is_filled else value)
