"""The GEMM on AMX. It takes the same packed inputs as the vector kernels, and has their outer loops."""

from __future__ import annotations

from collections.abc import Callable

from devir.dialect.definition.access import Access, known_stride, stride_of
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.internal import PairedMatmul
from devir.dialect.ops.quantized.packed import BlockedMatmul
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.amx.instructions import PRODUCTS, SIDE, release
from devir.lowering.backends.cpu.amx.tiles import SPAN, AmxTile, PairedTile, QuantizedTile, Rows
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.gemm.packing import GemmIndices
from devir.lowering.backends.cpu.gemm.panels import Panel, PanelKernel, Piece
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# With no more rows than this, a GEMM waits for its weight, and vectors are as quick.
FEW_ROWS = 4
# Rows that are not evenly spaced, such as a convolution's windows, are first copied to the stack.
MAX_STAGED_BYTES = 768 << 10


class AmxGemmKernel(PanelKernel, name="amx_gemm"):
    computes = (PairedMatmul, BlockedMatmul)

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        at, left = GemmIndices(graph, anchor), graph.type_of(anchor.inputs[0])
        dtype = anchor.op.input_codes if isinstance(anchor.op, BlockedMatmul) else left.dtype
        if dtype not in PRODUCTS or PRODUCTS[dtype][0] not in target_of(graph.function).extensions:
            return False
        if not isinstance(depth := left.shape[-1], int) or not depth or at.lane.extent % SIDE != 0:
            return False
        *_, stored = graph.view_chain(at.left, padded=True)
        fits = _is_evenly_spaced(graph, at, stored) or SPAN * depth * left.dtype.itemsize <= MAX_STAGED_BYTES
        return fits and not sizes.at_most(at.row.extent, FEW_ROWS)

    def choose_tile(self, schedule: Schedule) -> tuple[int, tuple[int, int]]:
        op = self.anchor.op
        self.tile: AmxTile = (
            QuantizedTile(op.format, op.input)
            if isinstance(op, BlockedMatmul)
            else PairedTile(sizes.example(self.at.k.extent))
        )
        self.is_staged = not _is_evenly_spaced(self.fusion.graph, self.at, self.left)
        # With one row to a tile, some tiles could be left with none, which AMX does not allow.
        return schedule.choose("tile_rows", SPAN, range(2, SPAN + 1)), self.tile.step

    def _many_rows(self) -> int:
        """Reading the weight twice costs more here, so the rows must outweigh it."""
        return max(super()._many_rows(), sizes.example(self.columns))

    def _panels_per_group(self) -> int:
        """A group shares one copy of the rows."""
        return self._panels_that_fit() if self.is_staged else super()._panels_per_group()

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        # The rows that the registers have been given. Changing them takes as long as several products.
        self.height = emitter.code.variable(0)
        super().emit(emitter, begin, end)
        release(emitter.code)

    def multiplier(self, emitter: Emitter, piece: Piece) -> Callable[[Panel], None]:
        left = self._staged(emitter, piece) if self.is_staged else self._in_place(emitter, piece)
        with emitter.code.when(self.height.get().ne(left.half)):
            self.tile.configure(left.half)
            self.height.set(left.half)
        return lambda panel: self.tile.multiply(left, piece.segments * piece.steps, panel)

    def _words(self, elements: Value) -> Value:
        return elements * self.left_dtype.itemsize >> 2

    def _in_place(self, emitter: Emitter, piece: Piece) -> Rows:
        at = self.at
        place = emitter.inner(
            {at.row: piece.first_row, at.segment: piece.first_segment, at.k: piece.first_step * self.step[0]}
        )
        first, _ = place.locate(emitter.inputs[self.left.value], self.left)
        stride = emitter.integer(known_stride(self.left.offset(emitter.graph), at.row))
        return Rows(first.to(DType.int32), self._words(stride), piece.rows)

    def _staged(self, emitter: Emitter, piece: Piece) -> Rows:
        code, lanes = emitter.code, tiles.MAX_ROWS
        depth = sizes.example(self.at.k.extent * self.at.segment.extent) * self.left_dtype.itemsize // 4
        # An odd number of cache lines spreads the rows over the cache's sets.
        stride = (-(-depth // SIDE) | 1) * SIDE
        staged, table = code.stack(DType.int32, SPAN * stride), code.stack(DType.int64, lanes)
        words = self._words(piece.steps * self.step[0])
        whole = words & -SIDE
        with code.loop(0, piece.rows, lanes) as first, code.loop(0, piece.segments) as segment:
            table.store(self.addresses(emitter, piece, segment, first))
            with code.loop(0, (piece.rows - first).least(lanes)) as row:
                source = Pointer.at(table[row], DType.int32)
                target = staged + ((first + row) * stride + segment * words)
                with code.loop(0, whole, SIDE) as word:
                    (target + word).store((source + word).load(SIDE))
                with code.when(whole < words):
                    mask = code.first_lanes(words - whole, SIDE)
                    (target + whole).store((source + whole).load(SIDE, mask), mask)
        return Rows(staged, stride, piece.rows)


def _is_evenly_spaced(graph: Graph, at: GemmIndices, stored: Access) -> bool:
    stride = stride_of(stored.offset(graph), at.row)
    is_whole_words = stride is not None and stride * graph.type_of(stored.value).dtype.itemsize % 4 == 0
    return at.segment.extent == 1 and not stored.guards and is_whole_words
