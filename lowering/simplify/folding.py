"""Evaluates ops on constants while compiling."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from devir.dialect import reference
from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, weight_origin
from devir.dialect.definition.op import fields_of
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Constant, Copy, Full, Iota, Weight
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.quantized.weights import ReadsBlocks
from devir.dialect.ops.views import Broadcast, Pad, Reshape, View
from devir.dialect.symbolic import sizes
from devir.dialect.types import TensorType
from devir.runtime.errors import ExecutionError

# Folding may make a constant of this many bytes out of smaller ones.
GROWTH_LIMIT = 1 << 19
# Packing pads a weight of one column to the width of a vector.
PADDING_GROWTH = 16
# How many ops after a widening are followed, to see whether one narrows the weight again.
MAX_WIDE_OPS = 6
# These cost a kernel nothing, and would cost memory as constants.
_IMPLICIT = (Broadcast, Full, Iota)


class Folder:
    """A rule for one walk over a function.

    It never stores a weight in a wider dtype, unless that is only a vector, and arithmetic is folded into it.
    """

    def __init__(self) -> None:
        # What is constant but too wide to store, with its weight and the number of ops since that.
        self._wide: dict[ir.Value, tuple[Node, int]] = {}
        self._folded: set[ir.Operation] = set()
        self._made: set[ir.Value] = set()

    def __call__(self, builder: OpBuilder, node: Node) -> Array | None:
        graph = builder.graph
        if not node.inputs or isinstance(node.op, (Copy, ReadsBlocks, *_IMPLICIT)) or not _is_static(node):
            return None
        if not all(self._is_known(graph, value) for value in node.inputs):
            return None
        weights = list(self._weights_behind(graph, node))
        if narrower := [weight for weight, _ in weights if _widens(node, weight.type)]:
            if (distance := 1 + max(count for _, count in weights)) <= MAX_WIDE_OPS:
                self._wide[node.result] = narrower[0], distance
            return None
        stored = any(value in self._wide or builder.data_of(value) is not None for value in node.inputs)
        given = sum(sizes.example(graph.type_of(value).nbytes) for value in node.inputs)
        room = GROWTH_LIMIT + stored * given * (PADDING_GROWTH if isinstance(node.op, Pad) else 1)
        if max(sizes.example(node.type.nbytes), given) > room:
            return None
        try:
            if (result := _reshaped_weight(builder, node)) is None:
                result = builder.derived_constant(
                    evaluate(builder, node), *(each.result for each, _ in weights)
                )
        except ExecutionError:
            return None  # It is an error only if the program is run.
        self._made.add(result.value)
        self._release(builder, node)
        return result

    def _is_known(self, graph: Graph, value: ir.Value) -> bool:
        node = graph.node(value)
        if node is None:
            return graph.constant(value) is not None
        if not isinstance(node.op, _IMPLICIT):
            return isinstance(node.op, Constant | Weight) or value in self._wide
        if not _is_static(node) or (
            isinstance(node.op, Iota) and sizes.example(node.type.nbytes) > GROWTH_LIMIT
        ):
            return False
        # Simplifying leaves no broadcast of a broadcast, so this goes at most three deep.
        return all(self._is_known(graph, source) for source in node.inputs)

    def _weights_behind(self, graph: Graph, node: Node) -> Iterator[tuple[Node, int]]:
        for value in node.inputs:
            source = graph.node(value)
            if source and isinstance(source.op, Broadcast):
                source = graph.node(source.inputs[0])
            if source and source.result in self._wide:
                yield self._wide[source.result]
            elif source and isinstance(source.op, Weight):
                yield source, 0

    def _release(self, builder: OpBuilder, node: Node) -> None:
        """Frees each step of a weight's packing once the next is made, so that they do not add up."""
        self._folded.add(node.operation)
        for source in map(builder.graph.node, node.inputs):
            if source is None or source.result not in self._made or not isinstance(source.op, Weight):
                continue
            if all(use.owner.operation in self._folded for use in source.result.uses):
                builder.weights.discard(source.op.key)


def _reshaped_weight(builder: OpBuilder, node: Node) -> Array | None:
    """The array is left as it is. To reshape it may take a copy, and loading the program makes one anyway."""
    source = builder.graph.node(node.inputs[0])
    if not (isinstance(node.op, Reshape) and source and isinstance(source.op, Weight)):
        return None
    key = builder.weights.unused_name(f"{weight_origin(source.op.key)}#folded")
    builder.weights.add(key, source.op.elements(source.type, builder.weights))
    return builder.emit(Weight(key, node.type.shape, node.type.dtype))


def _is_static(node: Node) -> bool:
    given = [getattr(node.op, field.name) for field in fields_of(node.op) if field.type == "Size"]
    return all(isinstance(size, int) for size in (*node.type.shape, *given))


def _widens(node: Node, weight: TensorType) -> bool:
    result, is_vector = node.type, sizes.example(weight.numel) == max(weight.extents, default=1)
    saves_arithmetic = is_vector and not isinstance(node.op, Cast | View)
    is_larger = sizes.example(result.nbytes) > sizes.example(weight.nbytes)
    return result.dtype.itemsize > weight.dtype.itemsize and is_larger and not saves_arithmetic


def evaluate(builder: OpBuilder, node: Node) -> Data:
    """For an op that depends only on constants."""
    graph = builder.graph
    if (data := builder.data_of(node.result)) is not None:
        return data

    def data_of(value: ir.Value) -> Data:
        if (source := graph.node(value)) is None:
            return np.asarray(graph.constant(value), graph.type_of(value).dtype.numpy)
        return evaluate(builder, source)

    return reference.apply(node.op, node.type, list(map(data_of, node.inputs)))
