"""Two ways to run attention: a block takes all the keys, or several share them and a launch joins them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cuda.alignment import choose_vectors
from devir.lowering.backends.cuda.attention.block import Block
from devir.lowering.backends.cuda.attention.softmax import by_row, weight
from devir.lowering.backends.cuda.attention.tile import choose_tile
from devir.lowering.backends.cuda.attention.visibility import scale_left
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import alignment_of, joined, lane_of
from devir.lowering.backends.cuda.gemm.mma import MMA_COLUMNS
from devir.lowering.backends.cuda.gemm.product import loads_of
from devir.lowering.backends.cuda.kernel import GpuKernel, Scratch, Stage, blocks_for
from devir.lowering.backends.cuda.kernels.spans import Span, spans
from devir.lowering.backends.cuda.warp import instructions
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import coordinates
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType

# The shuffle of the results in shared memory repeats after so many columns.
_RESULT_PERIOD = 32


class _Tiled(GpuKernel):
    def __init__(self, fusion: Fusion, parts: Size = 1) -> None:
        super().__init__(fusion, Schedule({}))
        self.indices = indices = AttentionIndices(fusion)
        self.tile, self.parts = choose_tile(indices), parts
        self.slices = math.ceil(sizes.example(indices.e.extent) / self.tile.columns)
        self.grid = [
            sizes.ceildiv(indices.row.extent, self.tile.rows),
            indices.batch.extent,
            self.slices,
            parts,
        ]
        self.blocks = sizes.product(self.grid)

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code, tile = emitter.code, self.tile
        with code.loop(code.block_number(), emitter.integer(self.blocks), code.block_count()) as number:
            row, batch, column, part = coordinates(emitter, number, self.grid)
            # The last rows start first, since with `causal` they take longest.
            row = emitter.integer(self.grid[0] - 1) - row
            at = emitter.inner({self.indices.batch: batch})
            with code.without_hoisting():
                block = Block(at, self.indices, tile, row * tile.rows, column * tile.columns)
                block.attend(part, emitter.integer(self.parts))
                self._finish(block, part)

    def _finish(self, block: Block, part: Value) -> None:
        raise NotImplementedError


class WholeKernel(_Tiled):
    """The results pass through shared memory, which makes the epilogue ordinary code on vectors."""

    def stages(self) -> list[Stage]:
        return [Stage(self.blocks, self._emit, threads=self.tile.threads)]

    def _finish(self, block: Block, part: Value) -> None:
        code, fusion, indices = block.code, self.fusion, self.indices
        factors = by_row(indices.normalizer(block.emitter, block.softmax.totals()))
        # Other warps may still be reading their queries.
        code.barrier()
        for half, row in enumerate(block.rows):
            for column, pair in _pairs(block, half, factors):
                # Whole periods stay constants, which need no register.
                within = column % _RESULT_PERIOD
                address = self._result_at(block, row, block.column + within) + (column - within)
                address.store(pair, alignment=8)
        code.barrier()
        loop, accesses = Loop(indices.e, indices.e.extent), loads_of(fusion, indices.root)
        cost = 1 + sum(node.op.cost for node in fusion.nodes if node is not fusion.anchor)
        vectors = choose_vectors(fusion.graph, [*accesses, *fusion.stores(indices.root)], loop, cost, most=4)
        for span in spans([loop], vectors):
            self._store(block, span)
        # The next tile's copies overwrite the results.
        code.barrier()

    def _result_at(self, block: Block, row: Value, column: Value) -> Pointer:
        """Groups of eight are shuffled, so that the rows of a fragment do not meet in a bank."""
        shared = block.code.shared(DType.float32, self.tile.rows * self.tile.result_stride)
        return shared + (row * self.tile.result_stride + (column ^ (row % 4 * MMA_COLUMNS)))

    def _store(self, block: Block, span: Span) -> None:
        """The epilogue, for those of the tile's columns that are in `span`."""
        code, emitter, indices, width = block.code, block.emitter, self.indices, span.width
        start, end = emitter.integer(span.start), emitter.integer(span.start + span.steps * width)
        per_row = self.tile.result_stride // width
        with code.loop(code.thread(), self.tile.rows * per_row, code.threads) as item:
            within = item // per_row, item % per_row * width
            row, column = block.first_row + within[0], block.first_column + within[1]
            with code.when((row < emitter.integer(indices.row.extent)) & (column >= start) & (column < end)):
                at = emitter.inner({indices.row: row, indices.e: column})
                at = at.along(indices.e, column, width) if width > 1 else at
                results = self._result_at(block, *(each.cast(DType.int32) for each in within))
                at.store_epilogue(indices.root, results.load(width, None, alignment_of(DType.float32, width)))


class SplitKernel(_Tiled):
    """Each part stores a record for each row: its peak, its total and its sums."""

    _HEADER = 2

    def stages(self) -> list[Stage]:
        rows = self.indices.batch.extent * self.indices.row.extent
        records = Scratch(DType.float32, rows * self.parts * self._record_length)
        return [
            Stage(self.blocks, self._emit, records, threads=self.tile.threads),
            Stage(blocks_for(rows * self.indices.e.extent), self._join, reads=[records]),
        ]

    @property
    def _record_length(self) -> int:
        return self._HEADER + self.slices * self.tile.columns

    def _record(self, emitter: GpuEmitter, records: Pointer, part: Value) -> Pointer:
        batch, row = self.indices.batch, self.indices.row
        first = emitter.integer((batch.expr * row.extent + row.expr) * self.parts)
        return records + (first + part) * self._record_length

    def _finish(self, block: Block, part: Value) -> None:
        code, emitter = block.code, block.emitter
        peaks, totals = block.softmax.peaks.get(), block.softmax.totals()
        for half, within in enumerate(block.rows):
            row = block.first_row + within.cast(DType.int64)
            with code.when(row < emitter.integer(self.indices.row.extent)):
                record = self._record(emitter.inner({self.indices.row: row}), emitter.output, part)
                with code.when(block.column.eq(0) & block.first_column.eq(0)):
                    record.store(joined([lane_of(peaks, half), lane_of(totals, half)]), alignment=8)
                for column, pair in _pairs(block, half, 1.0):
                    (record + self._HEADER + block.first_column + block.column + column).store(
                        pair, alignment=8
                    )
        # The next tile's copies overwrite the queries.
        code.barrier()

    def _join(self, emitter: GpuEmitter, scratch: list[Pointer]) -> None:
        code, indices, (records,) = emitter.code, self.indices, scratch
        counters, parts = (indices.batch, indices.row, indices.e), emitter.integer(self.parts)
        extents = [counter.extent for counter in counters]
        with code.grid_loop(emitter.integer(sizes.product(extents))) as number:
            at = emitter.inner(dict(zip(counters, coordinates(emitter, number, extents), strict=True)))
            peak, total, result = (code.variable(code.constant(x, DType.float32)) for x in (-math.inf, 0, 0))
            with code.loop(0, parts) as part:
                peak.set(instructions.maximum(peak.get(), self._record(at, records, part)[0]))
            with code.loop(0, parts) as part:
                record = self._record(at, records, part)
                factor = weight(record[0], peak.get(), scale_left(indices))
                total.set(record[1].fma(factor, total.get()))
                result.set(record[at.bound[indices.e] + self._HEADER].fma(factor, result.get()))
            at.store_epilogue(indices.root, result.get() * indices.normalizer(at, total.get()))


def _pairs(block: Block, half: int, factors: Value | float) -> Iterator[tuple[int, Value]]:
    """The lane's sums in one of its rows, two at a time, with their distance from its first column."""
    for number, total in enumerate(block.sums.totals().values()):
        sums = total * factors
        yield number * MMA_COLUMNS, sums.shuffle(sums, (2 * half, 2 * half + 1))
