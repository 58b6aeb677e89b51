"""The GEMM over a quantized weight. It differs from the plain one in its inputs' form and its inner loop."""

from __future__ import annotations

import math

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.ops.quantized.packed import BlockedInput, BlockedMatmul
from devir.dialect.ops.quantized.weights import QuantizedContraction, QuantizedConvolution, QuantizedMatmul
from devir.dialect.ops.views import Relayout
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.gemm import packing, tiles
from devir.lowering.backends.cpu.gemm.dots import dot_for
from devir.lowering.backends.cpu.gemm.kernel import GemmKernel
from devir.lowering.backends.cpu.quantized.tile import BlockedTile
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.framework.rewrite import inputs_of
from devir.runtime.dtypes import DType


class QuantizedGemmKernel(GemmKernel, name="quantized_gemm"):
    computes, prepares = (BlockedMatmul,), (QuantizedMatmul, QuantizedConvolution)

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array:
        op, target, (x, rows) = node.op, target_of(builder.graph.function), inputs_of(builder, node)
        assert isinstance(op, QuantizedContraction)
        blocked = BlockedInput(op.group, op.rounds_input and dot_for(target, DType.int8) is not None)
        if not isinstance(op, QuantizedConvolution):
            return _product(target, op, _blocks(blocked, x), rows, blocked.rounds)
        # Each pixel has its own blocks, so windows read them in place, and a block of zeros is the padding.
        rank, taps = x.rank - 2, rows.shape[1:-1]
        pixels = _blocks(blocked, x.permute(0, *range(2, x.rank), 1))
        windows = op.plain.windowed(pixels, rows.type.with_shape((1, 1, *taps)), 1, lambda padded: padded)
        windows = windows.permute(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
        count = math.prod(map(sizes.example, taps))
        left = windows.reshape(*windows.shape[: rank + 1], count * pixels.shape[-1])
        result = _product(target, op, left, rows.reshape(rows.shape[0], -1), blocked.rounds, count)
        return builder.emit(Relayout((0, rank + 1, *range(1, rank + 1))), result)

    def choose_tile(self) -> tiles.Tile:
        op = self.anchor.op
        assert isinstance(op, BlockedMatmul)
        return BlockedTile(op.format, op.input, self.required_dot(DType.int8) if op.is_rounded else None)


def _blocks(op: BlockedInput, x: Array) -> Array:
    return x.builder.emit(op, x.pad(-1, 0, -sizes.example(x.shape[-1]) % op.group))


def _product(
    target: Target, op: QuantizedContraction, left: Array, rows: Array, is_rounded: bool, segments: int = 1
) -> Array:
    columns, segments = rows.shape[0], segments if segments <= packing.MAX_SEGMENTS else 1
    product = BlockedMatmul(columns, segments, op.bits, op.group, op.wide_scales, is_rounded)
    flat = left.reshape(sizes.product(left.shape[:-1]), left.shape[-1])
    return left.builder.emit(product, flat, packing.panels_of(target, rows.T)).reshape(
        *left.shape[:-1], columns
    )
