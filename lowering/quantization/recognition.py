"""Finds the weights that a model dequantizes for itself, as torchao's do, and puts them in blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, convert
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Constant, Full, Weight
from devir.dialect.ops.pointwise.arithmetic import Add, Mul, Sub
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.quantized.blocks import GROUP_STEP, BlockFormat
from devir.dialect.ops.views import Permute, Reshape
from devir.lowering.simplify.folding import evaluate
from devir.runtime.dtypes import DType

MAX_GROUP = 256
# The most ops between the codes and their use.
MAX_STEPS = 12


class Affine(NamedTuple):
    """`codes * scale + offset`. The last two broadcast to the codes, which come from the weight `key`."""

    key: str
    codes: Data
    scale: Data
    offset: Data

    def moved(self, view: Callable[[Data], Data]) -> Affine:
        whole = (np.broadcast_to(part, self.codes.shape) for part in self[1:])
        return Affine(self.key, *map(view, whole))


def affine_of(builder: OpBuilder, value: ir.Value, steps: int = MAX_STEPS) -> Affine | None:
    """None unless `value` is a weight of bytes after views, casts and arithmetic with smaller constants."""
    graph = builder.graph
    if not steps or (node := graph.node(value)) is None or not _is_plain(graph, node):
        return None
    op, dtype = node.op, node.type.dtype
    if isinstance(op, Weight) and dtype in (DType.int8, DType.uint8):
        return Affine(op.key, evaluate(builder, node), np.ones((), np.float32), np.zeros((), np.float32))
    if isinstance(op, Permute | Reshape):
        found = affine_of(builder, node.inputs[0], steps - 1)
        return found and found.moved(lambda part: op.reference(node.type, part))
    if isinstance(op, Cast):
        is_exact = dtype.is_float or (graph.type_of(node.inputs[0]).dtype.is_integer and dtype.itemsize > 1)
        return affine_of(builder, node.inputs[0], steps - 1) if is_exact else None
    # Narrower integers could wrap around.
    if type(op) not in (Add, Sub, Mul) or not (
        dtype.is_float or (dtype.itemsize > 2 and type(op) is not Mul)
    ):
        return None
    first, second = node.inputs
    if graph.type_of(first).shape != node.type.shape and type(op) is not Sub:
        first, second = second, first
    other = graph.node(second)
    if graph.type_of(first).shape != node.type.shape or other is None or not _is_constant(graph, other):
        return None
    if (found := affine_of(builder, first, steps - 1)) is None:
        return None
    operand = convert(evaluate(builder, other), DType.float32)
    if type(op) is Mul:
        return found._replace(scale=found.scale * operand, offset=found.offset * operand)
    return found._replace(offset=found.offset + operand if type(op) is Add else found.offset - operand)


def _is_plain(graph: Graph, node: Node) -> bool:
    tensors = (graph.type_of(value) for value in node.inputs if not graph.is_scalar(value))
    is_static = all(isinstance(size, int) and size for size in node.type.shape)
    return is_static and all(tensor.device == node.type.device for tensor in tensors)


def _is_constant(graph: Graph, node: Node | None) -> bool:
    while node and isinstance(node.op, Cast | Permute | Reshape) and _is_plain(graph, node):
        node = graph.node(node.inputs[0])
    if node and isinstance(node.op, Full):
        return _is_plain(graph, node) and graph.constant(node.inputs[0]) is not None
    return node is not None and isinstance(node.op, Constant | Weight)


def blocks_of(rows: Affine) -> tuple[Data, BlockFormat] | None:
    """The last dimension as rows of blocks, or None if its scales lie in groups that no block fits."""
    _, codes, scale, offset = rows
    depth, others = codes.shape[-1], tuple(range(codes.ndim - 1))
    changes = ((scale[..., 1:] != scale[..., :-1]) | (offset[..., 1:] != offset[..., :-1])).any(others)
    if changes.any():
        run = math.gcd(*(np.flatnonzero(changes) + 1).tolist())
        group = max(
            (size for size in range(GROUP_STEP, MAX_GROUP + 1, GROUP_STEP) if run % size == 0), default=0
        )
    else:
        group = -(-depth // (-(-depth // MAX_GROUP) * GROUP_STEP)) * GROUP_STEP
    if not group:
        return None
    least = int(codes.min())
    scales = scale[..., ::group]
    offsets = offset[..., ::group] + least * scales
    header = np.stack([scales, offsets])
    if not np.isfinite(header).all():
        return None
    is_wide = bool((convert(convert(header, DType.bfloat16), DType.float32) != header).any())
    form = BlockFormat(4 if int(codes.max()) - least < 16 else 8, group, is_wide)
    unsigned = np.pad(
        codes.view(np.uint8) - np.uint8(least % 256), [*[(0, 0)] * len(others), (0, -depth % group)]
    )
    return form.pack(unsigned.reshape(*scales.shape, group), scales, offsets), form
