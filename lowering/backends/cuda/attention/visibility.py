"""Which keys the queries of a tile see, and which steps can therefore be skipped."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from devir.dialect.definition.access import Access
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cuda.alignment import choose_vectors
from devir.lowering.backends.cuda.attention.softmax import by_row
from devir.lowering.backends.cuda.attention.tile import Tile
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import WARP, joined, lanes_of
from devir.lowering.backends.cuda.gemm.mma import MMA_COLUMNS
from devir.lowering.backends.cuda.gemm.product import loads_of
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType

# Models often hide a key by adding the least finite number. It then has no weight beside an ordinary peak.
_NEGLIGIBLE, _ORDINARY = -1e38, -1e30


def scale_left(indices: AttentionIndices) -> float:
    """The softmax scales at no cost, but only by a moderate positive number and with nothing added."""
    return indices.op.scale if not indices.masks and 2**-20 <= indices.op.scale <= 2**20 else 1.0


class Visibility:
    """`rows` are the lane's two, and `last_row` is the tile's. No query sees a key from `end` on."""

    def __init__(
        self, emitter: GpuEmitter, indices: AttentionIndices, tile: Tile, rows: list[Value], last_row: Value
    ) -> None:
        self.emitter, self.code, self.indices, self.tile = emitter, emitter.code, indices, tile
        self.rows, self.end = rows, self._limit(last_row)
        self.limits = [self._limit(row) for row in rows]
        self.column = emitter.code.thread() % 4 * 2

    def apply(self, scores: Sequence[Value], first: Value) -> list[Value]:
        """The fragments of a step from the key `first` on, with -inf for each key that is hidden."""
        code, scale = self.code, self.indices.op.scale
        scores = [each * scale for each in scores] if scale_left(self.indices) != scale else scores
        variables = [code.variable(each) for each in self._masked(scores, first)]
        with code.when(first + self.tile.keys > self.limits[0]):
            left = [(limit - first - self.column).least(self.tile.keys) for limit in self.limits]
            seen = by_row(joined([each.greatest(0).cast(DType.int32) for each in left]))
            for number, variable in enumerate(variables):
                columns = (code.lane_numbers(4, DType.int32) & 1) + number * MMA_COLUMNS
                variable.set((columns < seen).where(variable.get(), -math.inf))
        return [variable.get() for variable in variables]

    def next_step(self, start: Value, stride: Value, peaks: Value) -> Value:
        """The first key of the first step, of those from `start` on, that the mask does not hide wholly."""
        if not self.indices.skips_by_mask:
            return start
        code, floors = self.code, by_row((peaks > _ORDINARY).where(peaks.like(_NEGLIGIBLE), -math.inf))
        first, is_searching = code.variable(start), code.variable(start < self.end)
        with code.repeat_while(is_searching.get):
            zeros = [floors.like(0).spread(4)] * (self.tile.keys // MMA_COLUMNS)
            seen = [~(each <= floors) for each in self._masked(zeros, first.get())]
            is_hidden = ~self._in_any_thread(functools.reduce(operator.or_, seen).fold(operator.or_))
            first.set(is_hidden.where(first.get() + stride, first.get()))
            is_searching.set(is_hidden & (first.get() < self.end))
        return first.get()

    def _limit(self, row: Value) -> Value:
        at = self.emitter.inner({self.indices.row: row})
        keys = at.integer(self.indices.key.extent)
        return keys.least(at.integer(self.indices.query) + 1) if self.indices.op.causal else keys

    def _masked(self, scores: Sequence[Value], first: Value) -> list[Value]:
        masks = (self._fragments(mask, first) for mask in self.indices.masks)
        return [self.indices.masked(each, own) for each, *own in zip(scores, *masks, strict=True)]

    def _fragments(self, mask: Access, first: Value) -> list[Value]:
        """Those of a step. A key past the end repeats the last."""
        emitter, key = self.emitter, self.indices.key
        vectors = choose_vectors(emitter.graph, loads_of(emitter.fusion, mask), Loop(key, key.extent), 1, 2)
        width = vectors.width if vectors.covered == key.extent else 1
        dtype = emitter.index_dtype(key.extent)
        start, last = (x.cast(dtype) for x in (first + self.column, emitter.integer(key.extent - width)))
        rows = [emitter.inner({self.indices.row: row}) for row in self.rows]

        def elements(row: GpuEmitter, column: int) -> list[Value]:
            position = (start + column).least(last).cast(DType.int64)
            at = row.along(key, position, width) if width > 1 else row.inner({key: position})
            return lanes_of(at.element(mask).spread(width))

        return [
            joined([x for row in rows for at in range(0, 2, width) for x in elements(row, column + at)])
            for column in range(0, self.tile.keys, MMA_COLUMNS)
        ]

    def _in_any_thread(self, holds: Value) -> Value:
        code, warps, word = self.code, self.tile.warps, holds.cast(DType.int32)
        for bits in (1, 2, 4, 8, 16):
            word |= code.exchange(word, bits)
        start = self.tile.starts[-1] // 4
        words = code.shared(DType.int32, start + warps) + start
        with code.when((code.thread() % WARP).eq(0)):
            words[code.thread() // WARP] = word
        code.barrier()
        found = words.load(warps, alignment=4 * warps).fold(operator.or_)
        code.barrier()
        return found.ne(0)
