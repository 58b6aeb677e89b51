"""One block's pass over the keys, for one tile of queries.

The keys and the values have one place each in shared memory. The values of a step arrive while its keys are
multiplied, and the next keys while its values are. The scores stay in registers, because the fragments of a
product can be those of the next one's left input.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from devir.dialect.definition.access import Access
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cuda.attention.softmax import RunningSoftmax
from devir.lowering.backends.cuda.attention.tile import PAIR_COLUMNS, Tile
from devir.lowering.backends.cuda.attention.visibility import Visibility, scale_left
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import VECTOR_BYTES, WARP, joined
from devir.lowering.backends.cuda.gemm.mma import MMA_COLUMNS, MMA_DEPTH, MMA_ROWS
from devir.lowering.backends.cuda.gemm.operands import CopyingLoader, Loader, Operand, SharedTile
from devir.lowering.backends.cuda.gemm.sums import Sums, sums_for
from devir.lowering.backends.cuda.target import allows_tf32
from devir.lowering.backends.cuda.warp import fragments, instructions
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# The shuffle of a shared tile repeats after so many rows and bytes.
_PERIOD_ROWS, _PERIOD_BYTES = 8, 128
# The most asynchronous copies that a thread makes for one tile, since each is written out.
_MAX_COPIES = 32
# Of each float32 key, for one trip of the loop that sums the scores.
_TRIP_BYTES = 2 * MMA_DEPTH


class _Staged:
    """An input's tile in shared memory. Rows and columns past the input's end are zeros."""

    def __init__(
        self, emitter: GpuEmitter, access: Access, counters: Sequence[Counter], tile: SharedTile, at: Pointer
    ) -> None:
        row, column = counters
        guarded = dataclasses.replace(access, guards=(row.extent - 1 - row.expr,))
        self.operand = Operand(emitter.fusion, guarded, row, column)
        self.emitter, self.tile, self.start = emitter, tile, at

    def fetch(self, row: Value, column: Value) -> None:
        operand, tile, threads = self.operand, self.tile, self.emitter.code.threads
        pieces = tile.depth // (operand.copy_bytes or 1)
        can_copy = operand.copy_bytes and pieces <= threads <= tile.rows * pieces <= _MAX_COPIES * threads
        # Bands of whole periods have their addresses in common.
        band = SharedTile(max(threads // pieces, _PERIOD_ROWS), tile.depth) if can_copy else tile
        for first in range(0, tile.rows, band.rows):
            source = functools.partial(_row_from, row, first)
            loader = (CopyingLoader if can_copy else Loader)(operand, self.emitter, band, source)
            loader.fetch(self.start + first * tile.depth, column)
        instructions.commit_copies(self.emitter.code)

    def at(self, own: tuple[Value, Value], row: int, byte: int) -> Pointer:
        """So far from the lane's `own` row and byte. Whole periods stay constants, which need no register."""
        rows, nbytes = row % _PERIOD_ROWS, byte % _PERIOD_BYTES
        within = self.tile.offset(own[0] + rows, own[1] + nbytes)
        return self.start + within + ((row - rows) * self.tile.depth + byte - nbytes)


class Block:
    """It leaves the weighted sums of the values in `sums`, which are not yet divided by the totals."""

    def __init__(
        self, emitter: GpuEmitter, indices: AttentionIndices, tile: Tile, row: Value, column: Value
    ) -> None:
        self.emitter, self.code, self.indices, self.tile = emitter, emitter.code, indices, tile
        self.first_row, self.first_column = row, column
        code, thread = self.code, self.code.thread().cast(DType.int32)
        self.lane, self.warp_row = thread % WARP, thread // WARP * MMA_ROWS
        # The lane's two rows of the tile, and its first column in each fragment.
        self.column = fragments.c_position(self.lane, 0)[1]
        self.rows = [self.warp_row + fragments.c_position(self.lane, register)[0] for register in (0, 2)]
        # A row past the end sees what the last one does, and its results are dropped.
        last = emitter.integer(indices.row.extent - 1)
        rows = [(row + each.cast(DType.int64)).least(last) for each in self.rows]
        self.visibility = Visibility(emitter, indices, tile, rows, (row + (tile.rows - 1)).least(last))
        self.softmax = RunningSoftmax(code, scale_left(indices))
        self.sums = self._new_sums(tile.columns)
        shared = code.shared(DType.uint8, tile.starts[-1])
        counters = (indices.row, indices.d), (indices.key, indices.d), (indices.key, indices.e)
        self.queries, self.keys, self.values = (
            _Staged(emitter, access, along, place, shared + start)
            for access, along, place, start in zip(
                (indices.q, indices.k, indices.v), counters, tile.inputs, tile.starts, strict=False
            )
        )

    def attend(self, part: Value, parts: Value) -> None:
        """Of every `parts` steps it takes number `part`, so all parts share the filled end of a cache."""
        code, visibility, zero = self.code, self.visibility, self.code.integer(0)
        stride, current = parts * self.tile.keys, code.variable(0)

        def advance(start: Value) -> None:
            current.set(visibility.next_step(start, stride, self.softmax.peaks.get()))

        def fetch_keys() -> None:
            with code.when(current.get() < visibility.end):
                self.keys.fetch(current.get(), zero)

        self.queries.fetch(self.first_row, zero)
        advance(part * self.tile.keys)
        fetch_keys()
        self._await_copies()
        held = self._query_fragments(0, self.tile.depth_bytes) if self.tile.holds_queries else []
        with code.repeat_while(lambda: current.get() < visibility.end):
            first = current.get()
            self.values.fetch(first, self.first_column)
            scores = self._scores(held)
            weights, factors = self.softmax.add(visibility.apply(scores, first))
            advance(first + stride)
            self._await_copies()
            fetch_keys()
            self.sums.scale(factors)
            self._add_values(weights, first)
            self._await_copies()

    def _await_copies(self) -> None:
        instructions.wait_copies(self.code, 0)
        self.code.barrier()

    def _new_sums(self, columns: int) -> Sums:
        shape = 1, columns // MMA_COLUMNS
        return sums_for(self.code, self.tile.dtype, shape, allows_tf32(self.emitter.graph.function))

    def _query_fragments(self, start: Value | int, nbytes: int) -> list[Value]:
        own = self.warp_row + self.lane % 16, self.lane // 16 * VECTOR_BYTES + start
        rows = (self.queries.at(own, 0, byte) for byte in range(0, nbytes, MMA_DEPTH))
        return [instructions.load_matrices(row, 4) for row in rows]

    def _scores(self, held: Sequence[Value]) -> list[Value]:
        tile, sums = self.tile, self._new_sums(self.tile.keys)
        if tile.dtype is DType.float32 and not held:
            # Written out, this loop makes ptxas split so many inputs ahead that it spills.
            with self.code.loop(0, tile.depth_bytes, _TRIP_BYTES) as number:
                start = number.cast(DType.int32)
                self._add_keys(sums, self._query_fragments(start, _TRIP_BYTES), start)
        else:
            self._add_keys(sums, held or self._query_fragments(0, tile.depth_bytes), 0)
        return list(sums.totals().values())

    def _add_keys(self, sums: Sums, queries: Sequence[Value], start: Value | int) -> None:
        own = self.lane % 8 + self.lane // 16 * 8, self.lane // 8 % 2 * VECTOR_BYTES + start
        for number, fragment in enumerate(queries):
            pairs = [
                instructions.load_matrices(self.keys.at(own, key, number * MMA_DEPTH), 4)
                for key in range(0, self.tile.keys, PAIR_COLUMNS)
            ]
            sums.add([fragment], [half for pair in pairs for half in _halves(pair)])

    def _add_values(self, weights: Sequence[Value], first: Value) -> None:
        tile, code = self.tile, self.code
        left = (self.visibility.end - first).least(tile.keys).cast(DType.int32)
        for key, low, high in zip(
            range(0, tile.keys, PAIR_COLUMNS), weights[::2], weights[1::2], strict=True
        ):
            if tile.dtype is not DType.float32:
                self._add_weighted(instructions.pack(low.shuffle(high, range(8)), tile.dtype), key)
                continue
            for at, each in ((key, low), (key + MMA_COLUMNS, high)):
                # Without the branch, ptxas splits so many inputs ahead that it spills.
                with code.when(left > at):
                    # Both inputs take a fragment's keys in the order 0, 2, 4, 6, 1, 3, 5, 7.
                    self._add_weighted(instructions.as_words(each.shuffle(each, (0, 2, 1, 3))), at)

    def _add_weighted(self, weights: Value, key: int) -> None:
        columns = range(0, self.tile.columns, PAIR_COLUMNS)
        values = [each for column in columns for each in self._value_fragments(key, column)]
        # A weight that is NaN reaches the result through its row's total.
        self.sums.add([weights], values, rows_are_small=True)

    def _value_fragments(self, key: int, column: int) -> list[Value]:
        lane, itemsize = self.lane, self.tile.dtype.itemsize
        if itemsize == 2:
            row = self.values.at((lane % 16, lane // 16 * VECTOR_BYTES), key, column * itemsize)
            return _halves(instructions.load_matrices(row, 4, transposed=True))
        own = lane % 4 * 2, lane // 4 * itemsize
        return [
            joined([self.values.at(own, key + odd, at * itemsize).to(DType.int32).load() for odd in range(2)])
            for at in (column, column + MMA_COLUMNS)
        ]


def _halves(pair: Value) -> list[Value]:
    return [pair.shuffle(pair, half) for half in ((0, 1), (2, 3))]


def _row_from(tile: Value, band: int, within: Value) -> Value:
    return tile + within.cast(DType.int64) + band
