"""The GEMM whose inner loop runs on the vector units."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.access import known_stride
from devir.dialect.definition.op import Op
from devir.dialect.diagnostics import Invalid
from devir.dialect.graph import Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.internal import PackedMatmul, PairedMatmul
from devir.dialect.ops.linear import Matmul
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.gemm import packing, tiles
from devir.lowering.backends.cpu.gemm.dots import Dot, dot_for
from devir.lowering.backends.cpu.gemm.panels import Panel, PanelKernel, Piece
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.framework.rewrite import inputs_of
from devir.runtime.dtypes import DType


class GemmKernel(PanelKernel, name="gemm"):
    computes: ClassVar[tuple[type[Op], ...]] = (PackedMatmul, PairedMatmul)
    prepares: ClassVar[tuple[type[Op], ...]] = (Matmul, Convolution)

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array:
        target, (a, b) = target_of(builder.graph.function), inputs_of(builder, node)
        if isinstance(node.op, Convolution):
            return packing.pack_convolution(target, node.op, a, b)
        return packing.pack_matmul(target, a, b)

    def choose_tile(self, schedule: Schedule) -> tuple[int, tuple[int, int]]:
        self.pages_ahead = 1
        if sizes.interval(self.rows)[0] <= tiles.FEW_ROWS:
            self.pages_ahead = schedule.choose("pages_ahead", self._pages_ahead(), (1, 2, 4, 8))
        self.tile = self.inner_loop()
        return tiles.choose_rows(schedule, self.tile.rows(self.target, self.width)), self.tile.step

    def _pages_ahead(self) -> int:
        """Looking far ahead only costs time where the weights stay in the cores' own caches."""
        weights = (node for node in self.fusion.graph.nodes() if isinstance(node.op, Weight))
        nbytes = sum(sizes.example(node.type.nbytes) for node in weights)
        return 8 if nbytes > 4 * self.target.private_cache_bytes else 1

    def inner_loop(self) -> tiles.Tile:
        is_paired = isinstance(self.anchor.op, PairedMatmul)
        dot = self.required_dot(DType.bfloat16) if is_paired else None
        return tiles.PlainTile(self.left_dtype, dot, self.pages_ahead)

    def required_dot(self, operand: DType) -> Dot:
        if (dot := dot_for(self.target, operand)) is None or self.width % self.lanes:
            raise self.packed_for_another(operand)
        return dot

    def packed_for_another(self, operand: DType) -> Invalid:
        return Invalid(
            f"was packed for a dot product of {operand} that {self.target.name} lacks; "
            "compile the model, or its IR from before --prepare-layouts"
        )

    def _possible_rows(self) -> list[int]:
        """Rows are shared evenly between tiles, so that none is left with too few to hide latency."""
        if not isinstance(self.rows, int):
            return list(range(1, int(min(self.tile_rows, sizes.interval(self.rows)[1])) + 1))
        count = max(sizes.example(self.tiles * self.row_parts), 1)
        return sorted({self.rows // count, -(-self.rows // count)} - {0})

    def multiplier(self, emitter: Emitter, piece: Piece) -> Callable[[Panel], None]:
        table = emitter.code.stack(DType.int64, tiles.MAX_ROWS * sizes.example(self.at.segment.extent))
        with emitter.code.loop(0, piece.segments) as segment:
            (table + segment * tiles.MAX_ROWS).store(self.addresses(emitter, piece, segment))
        stride = known_stride(self.left.offset(emitter.graph), self.at.k)
        step = 1 if stride == 1 else emitter.integer(stride)

        def multiply(panel: Panel) -> None:
            operands = tiles.Operands(
                table, left_step=step, segments=piece.segments, depth=piece.steps, **vars(panel)
            )
            tiles.multiply_rows(
                self.module, piece.rows, self._possible_rows(), self.width, self.tile, operands
            )

        return multiply
