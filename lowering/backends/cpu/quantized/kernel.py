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
from devir.lowering.backends.cpu.gemm.dots import Dot, dot_for
from devir.lowering.backends.cpu.gemm.kernel import GemmKernel
from devir.lowering.backends.cpu.quantized.tile import BlockedTile
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.quantization.signs import is_unsigned
from devir.lowering.simplify.experts import gathered_matrices
from devir.runtime.dtypes import DType


class QuantizedGemmKernel(GemmKernel, name="quantized_gemm"):
    computes, prepares = (BlockedMatmul,), (QuantizedMatmul, QuantizedConvolution)

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array:
        op, target, (x, rows) = node.op, target_of(builder.graph.function), inputs_of(builder, node)
        assert isinstance(op, QuantizedContraction)
        blocked = _input_form(target, op, x)
        if not isinstance(op, QuantizedConvolution):
            return _product(target, op, _blocks(blocked, x), rows, blocked)
        # Each pixel has its own blocks, so windows read them in place, and a block of zeros is the padding.
        rank, taps = x.rank - 2, rows.shape[1:-1]
        pixels = _blocks(blocked, x.permute(0, *range(2, x.rank), 1))
        windows = op.plain.windowed(pixels, rows.type.with_shape((1, 1, *taps)), 1, lambda padded: padded)
        windows = windows.permute(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
        count = math.prod(map(sizes.example, taps))
        left = windows.reshape(*windows.shape[: rank + 1], count * pixels.shape[-1])
        result = _product(target, op, left, rows.reshape(rows.shape[0], -1), blocked, count)
        return builder.emit(Relayout((0, rank + 1, *range(1, rank + 1))), result)

    def inner_loop(self) -> tiles.Tile:
        op = self.anchor.op
        assert isinstance(op, BlockedMatmul)
        dot = self.required_dot(op.input_codes) if op.input.rounds else None
        if dot and _could_saturate(dot, op.bits) and not op.bounds_pairs:
            raise self.packed_for_another(op.input_codes)
        return BlockedTile(op.format, op.input, dot, self.pages_ahead)


def _input_form(target: Target, op: QuantizedContraction, x: Array) -> BlockedInput:
    dot = dot_for(target, DType.uint8 if is_unsigned(x) else DType.int8)
    if dot is None or not op.rounds_input:
        return BlockedInput(op.group, DType.float32)
    return BlockedInput(op.group, dot.operand, _could_saturate(dot, op.bits))


def _could_saturate(dot: Dot, bits: int) -> bool:
    return dot.saturates and bits == 8


def _blocks(op: BlockedInput, x: Array) -> Array:
    return x.builder.emit(op, x.pad(-1, 0, -sizes.example(x.shape[-1]) % op.group))


def _product(
    target: Target, op: QuantizedContraction, left: Array, rows: Array, form: BlockedInput, segments: int = 1
) -> Array:
    columns, segments = rows.shape[-2], segments if segments <= packing.MAX_SEGMENTS else 1
    fields = op.bits, op.group, op.wide_scales, form.codes, form.bounds_pairs
    matrices, *chosen = gathered_matrices(rows) or [rows]
    flat = left.reshape(sizes.product(left.shape[:-1]), left.shape[-1]) if rows.rank == 2 else left
    panels = packing.panels_of(target, matrices.transpose(-1, -2))
    product = left.builder.emit(BlockedMatmul(columns, segments, *fields), flat, panels, *chosen)
    return product.reshape(*left.shape[:-1], columns)
