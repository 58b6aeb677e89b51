"""Evaluates ops on constants while compiling."""

from __future__ import annotations

import numpy as np

from devir.dialect import reference
from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data
from devir.dialect.definition.op import fields_of
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Copy, Full, Iota, Weight
from devir.dialect.ops.views import Broadcast, Pad
from devir.dialect.symbolic import sizes
from devir.runtime.errors import ExecutionError

# Folding may make a constant of this many elements out of smaller ones.
GROWTH_LIMIT = 1 << 16
# Packing pads a weight of one column to the width of a vector.
PADDING_GROWTH = 16
# These cost a kernel nothing, and would cost memory as constants.
_IMPLICIT = (Broadcast, Full, Iota)


def fold(builder: OpBuilder, node: Node) -> Array | None:
    if not node.inputs or isinstance(node.op, (Copy, *_IMPLICIT)) or not _is_static(node):
        return None
    inputs = [_data(builder, value) for value in node.inputs]
    if any(data is None for data in inputs):
        return None
    stored = any(builder.data_of(value) is not None for value in node.inputs)
    given = sum(data.size for data in inputs if data is not None)
    room = GROWTH_LIMIT + stored * given * (PADDING_GROWTH if isinstance(node.op, Pad) else 1)
    if max(sizes.example(node.type.numel), given) > room:
        return None
    try:
        result = reference.apply(node.op, node.type, inputs)
    except ExecutionError:
        return None  # It is an error only if the program is run.
    return builder.constant(result, _name(builder, node))


def _is_static(node: Node) -> bool:
    given = [getattr(node.op, field.name) for field in fields_of(node.op) if field.type == "Size"]
    return all(isinstance(size, int) for size in (*node.type.shape, *given))


def _data(builder: OpBuilder, value: ir.Value) -> Data | None:
    graph, node = builder.graph, builder.graph.node(value)
    if graph.is_scalar(value):
        known = graph.constant(value)
        return None if known is None else np.asarray(known, graph.type_of(value).dtype.numpy)
    if node is None or not isinstance(node.op, _IMPLICIT):
        return builder.data_of(value)
    if not _is_static(node) or (isinstance(node.op, Iota) and sizes.example(node.type.numel) > GROWTH_LIMIT):
        return None
    # Simplifying leaves no broadcast of a broadcast, so this goes at most three deep.
    inputs = [_data(builder, source) for source in node.inputs]
    return None if any(data is None for data in inputs) else reference.apply(node.op, node.type, inputs)


def _name(builder: OpBuilder, node: Node) -> str | None:
    """What is made from a weight stays outside the IR, and what is not stays inside."""
    for value in node.inputs:
        source = builder.graph.node(value)
        if source and isinstance(source.op, Broadcast):
            source = builder.graph.node(source.inputs[0])
        if source and isinstance(source.op, Weight):
            return builder.weights.unused_name(source.op.key.partition("#")[0] + "#folded")
    return None
