"""The kernel for attention, which never stores the scores.

A work item is a block of queries of one head, or of the heads that share their keys. It goes through the
keys a block at a time and keeps a running softmax. Its inputs are first copied to the stack, in the compute
type and in the layout that the matrix tiles want, so they may be any views. Keys before the first and after
the last one that a block of queries sees are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from devir.dialect.definition.access import Access, stride_of
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.attention import ATTENTIONS
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.work import WorkItems, runs, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

MAX_DEPTH = 512
PREFETCH_KEYS, CACHE_LINE_BYTES = 16, 64
# The stack space for a block of keys and values, and for a block of queries and their results.
KEY_BYTES, QUERY_BYTES = 128 << 10, 96 << 10


def _block(schedule: Schedule, name: str, room: int, unit: int) -> int:
    most = max(room // unit, 1) * unit
    return schedule.choose(name, most, range(unit, most, unit))


def _larger(a: Value, b: Value) -> Value:
    """It drops NaN, which reaches the result through its exponential instead."""
    return (b > a).where(b, a)


class AttentionKernel(CpuKernel, name="attention"):
    computes, takes_epilogue = ATTENTIONS, True

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        depths = [graph.type_of(value).shape[-1] for value in anchor.inputs[:3]]
        return all(isinstance(depth, int) and 0 < depth <= MAX_DEPTH for depth in depths)

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        return True

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.indices = AttentionIndices(fusion)
        self.op, self.dtype = self.indices.op, self.indices.dtype.compute
        self.lanes = lanes = self.target.lanes(self.dtype)
        self.score_width = tiles.panel_width(self.target, self.dtype, 1 << 20)
        self.depth = -(-sizes.example(self.indices.d.extent) // lanes) * lanes
        self.value_width = tiles.panel_width(self.target, self.dtype, self.indices.e.extent)
        self.breadth = -(-sizes.example(self.indices.e.extent) // self.value_width) * self.value_width
        row_bytes = (self.depth + self.breadth) * self.dtype.itemsize
        self.key_block = _block(schedule, "key_block", min(KEY_BYTES // row_bytes, 512), self.score_width)
        # The extra vector keeps rows out of each other's cache sets.
        self.score_stride = self.key_block + lanes
        self.tile_rows = tiles.tile_rows(self.target, self.dtype, self.score_width)
        if isinstance(rows := self.indices.row.extent, int):
            self.tile_rows = -(-rows // -(-rows // self.tile_rows))
        self.tile_rows = tiles.choose_rows(schedule, self.tile_rows)
        most = 48 if sizes.example(self.indices.batch.extent) < 4 else 256
        self.query_block = _block(
            schedule, "query_block", min(QUERY_BYTES // row_bytes, most), self.tile_rows
        )
        self.blocks = sizes.ceildiv(rows, self.query_block)

    @property
    def work(self) -> WorkItems:
        rows = sizes.minimum(self.indices.row.extent, self.query_block) + 8
        per_key = (self.depth + self.breadth + 30) // self.lanes
        return WorkItems(
            self.indices.batch.extent * self.blocks, rows * (self.indices.key.extent + 16) * per_key
        )

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code, dtype = emitter.code, self.dtype
        self.queries = code.stack(dtype, self.query_block * self.depth)
        self.results = code.stack(dtype, self.query_block * self.breadth)
        self.peaks, self.totals = (
            code.stack(dtype, self.query_block),
            code.stack(dtype, self.query_block * self.lanes),
        )
        self.limits = code.stack(DType.int64, self.query_block)
        self.keys = code.stack(dtype, self.depth * self.key_block)
        self.values = code.stack(dtype, self.key_block * self.breadth)
        self.scores = code.stack(dtype, self.tile_rows * self.score_stride)
        rows, blocks = emitter.integer(self.indices.row.extent), emitter.integer(self.blocks)
        with (
            runs(emitter, begin, end, [self.indices.batch.extent, self.blocks]) as ((batch,), start, stop),
            code.loop(start, stop) as block,
        ):
            emitter = emitter.inner({self.indices.batch: batch})
            first = block * rows // blocks
            count = (block + 1) * rows // blocks - first
            self._start_rows(emitter, first, count)
            limit = self._greatest_limit(code.integer(0), count)
            with code.loop(
                self._first_seen(emitter, first, count, limit), limit, self.key_block
            ) as first_key:
                key_count = (limit - first_key).least(self.key_block)
                self._stage_keys(emitter, first_key, key_count)
                with code.loop(0, count, self.tile_rows) as row:
                    live = (count - row).least(self.tile_rows)
                    seen = (self._greatest_limit(row, live) - first_key).least(key_count)
                    with code.when(seen > 0):
                        self._attend(emitter, first, row, live, first_key, seen)
            with code.loop(0, count) as row:
                self._finish_row(emitter.inner({self.indices.row: first + row}), row)

    def _along(self, emitter: Emitter, counter: Counter, body: Callable[[Emitter], None]) -> None:
        start, stop = emitter.code.integer(0), emitter.integer(counter.extent)
        vector_loop(emitter, counter, start, stop, self.lanes, counter.extent, body)

    def _stage(
        self, emitter: Emitter, access: Access, counter: Counter, target: Pointer, scale: float = 1
    ) -> None:
        def copy(at: Emitter) -> None:
            value = at.element(access).cast(self.dtype).spread(at.width)
            (target + at.bound[counter]).store(value if scale == 1 else value * scale)

        self._along(emitter, counter, copy)

    def _start_rows(self, emitter: Emitter, first: Value, count: Value) -> None:
        code, zeros = emitter.code, emitter.code.constant(0, self.dtype).spread(self.lanes)
        with code.loop(0, (count + self.tile_rows - 1) // self.tile_rows * self.tile_rows) as row:
            at = emitter.inner({self.indices.row: first + row.least(count - 1)})
            self._stage(at, self.indices.q, self.indices.d, self.queries + row * self.depth, self.op.scale)
            with code.loop(0, self.breadth, self.lanes) as column:
                (self.results + (row * self.breadth + column)).store(zeros)
            (self.totals + row * self.lanes).store(zeros)
            self.peaks[row], self.limits[row] = -math.inf, self._limit(at)

    def _limit(self, emitter: Emitter) -> Value:
        """A bound on the keys that a query sees."""
        code, keys = emitter.code, emitter.integer(self.indices.key.extent)
        limit = code.variable(keys.least(emitter.integer(self.indices.query) + 1) if self.op.causal else keys)
        if self.indices.skips_by_mask:
            searching = code.variable(limit.get() > 0)
            with code.repeat_while(searching.get):
                start = (limit.get() - 1) & -self.lanes
                hidden = self._are_hidden(emitter, start, limit.get())
                limit.set(hidden.where(start, limit.get()))
                searching.set(hidden & (start > 0))
        return limit.get()

    def _first_seen(self, emitter: Emitter, first: Value, count: Value, limit: Value) -> Value:
        """None of these rows sees a key before this one, as with a sliding window."""
        code = emitter.code
        if not self.indices.skips_by_mask:
            return code.integer(0)
        least = code.variable(limit)
        with code.loop(first, first + count) as row:
            at, start = emitter.inner({self.indices.row: row}), code.variable(0)
            with code.repeat_while(lambda: start.get() < least.get()):
                hidden = self._are_hidden(at, start.get(), least.get())
                least.set(hidden.where(least.get(), start.get()))
                start.set(start.get() + self.lanes)
        return least.get()

    def _are_hidden(self, emitter: Emitter, start: Value, stop: Value) -> Value:
        """Whether the masks hide one vector of keys from `start` on, as far as those are before `stop`."""
        code = emitter.code
        at = emitter.along(self.indices.key, start, self.lanes, code.first_lanes(stop - start, self.lanes))
        return ~(self._masked(at, code.constant(0, self.dtype)).ne(-math.inf) & at.mask).any()

    def _greatest_limit(self, row: Value, count: Value) -> Value:
        greatest = row.code.variable(0)
        with row.code.loop(row, row + count) as each:
            greatest.set(greatest.get().greatest(self.limits[each]))
        return greatest.get()

    def _masked(self, emitter: Emitter, scores: Value) -> Value:
        return self.indices.masked(scores, map(emitter.element, self.indices.masks))

    def _keys_from(self, column: Value) -> Pointer:
        """The transposed keys lie in panels."""
        within = column & (self.score_width - 1)
        return self.keys + ((column - within) * self.depth + within)

    def _stage_keys(self, emitter: Emitter, first: Value, count: Value) -> None:
        code = emitter.code
        rows = code.stack(self.dtype, self.lanes * self.depth)
        with code.loop(0, count, self.lanes) as column:
            with code.loop(0, self.lanes) as row:
                at = emitter.inner({self.indices.key: first + (column + row).least(count - 1)})
                self._stage(at, self.indices.k, self.indices.d, rows + row * self.depth)
                self._stage(at, self.indices.v, self.indices.e, self.values + (column + row) * self.breadth)
                self._prefetch(emitter.inner({self.indices.key: first + column + row + PREFETCH_KEYS}))
            with code.loop(0, self.depth, self.lanes) as d:
                target = self._keys_from(column) + d * self.score_width
                tiles.transpose(self.module, self.lanes, rows + d, self.depth, target, self.score_width)

    def _prefetch(self, emitter: Emitter) -> None:
        """One key and its value. A cache that is read for a single token comes from main memory."""
        for access, counter in (self.indices.k, self.indices.d), (self.indices.v, self.indices.e):
            stored = self.fusion.stored(access)
            if stride_of(stored.offset(emitter.graph), counter) == 1:
                base, step = emitter.inputs[stored.value], CACHE_LINE_BYTES // self.indices.dtype.itemsize
                row, _ = emitter.inner({counter: emitter.code.integer(0)}).locate(base, stored)
                for element in range(0, sizes.example(counter.extent), step):
                    (row + element).prefetch(locality=3)

    def _attend(
        self, emitter: Emitter, first: Value, row: Value, live: Value, first_key: Value, seen: Value
    ) -> None:
        """Adds `seen` keys to the tile of rows from `row` on."""
        code, depth = emitter.code, emitter.integer(self.indices.d.extent)
        queries = self._rows(self.queries + row * self.depth, self.depth)
        wide = (seen + self.lanes - 1) & -self.score_width
        for start, stop, width in ((0, wide, self.score_width), (wide, seen, self.lanes)):
            with code.loop(start, stop, width) as column:
                right, scores = self._keys_from(column), self.scores + column
                operands = tiles.Operands(queries, right, self.score_width, depth, scores, self.score_stride)
                tiles.multiply(self.module, self.tile_rows, width, self.dtype, operands)
        with code.loop(0, live) as each:
            at = emitter.inner({self.indices.row: first + row + each})
            self._weigh(at, row + each, self.scores + (each * self.score_stride - first_key), first_key, seen)
        weights = self._rows(self.scores, self.score_stride)
        with code.loop(0, self.breadth, self.value_width) as column:
            results = self.results + (row * self.breadth + column)
            operands = tiles.Operands(
                weights, self.values + column, self.breadth, seen, results, self.breadth, accumulates=1
            )
            tiles.multiply(self.module, self.tile_rows, self.value_width, self.dtype, operands)

    def _rows(self, first: Pointer, stride: int) -> Pointer:
        table = first.code.stack(DType.int64, tiles.MAX_ROWS)
        for row in range(self.tile_rows):
            table[row] = (first + row * stride).address()
        return table

    def _weigh(self, emitter: Emitter, row: Value, scores: Pointer, first_key: Value, seen: Value) -> None:
        """Turns a row's scores into exponentials, and brings what it has so far to their new peak."""
        code, old = emitter.code, self.peaks[row]
        peaks, stop = code.variable(old.spread(self.lanes)), first_key + seen

        def mask(at: Emitter) -> None:
            score = self._masked(at, (scores + at.bound[self.indices.key]).load(at.width))
            if self.op.causal:
                score = (at.integer(self.indices.key.expr - self.indices.query, each_lane=True) <= 0).where(
                    score, -math.inf
                )
            score = at.mask.where(score, -math.inf) if at.mask else score
            (scores + at.bound[self.indices.key]).store(score)
            peaks.set(_larger(peaks.get(), score))

        vector_loop(emitter, self.indices.key, first_key, stop, self.lanes, None, mask)
        self.peaks[row] = peak = peaks.get().fold(_larger)
        shift = peak.eq(-math.inf).where(0.0, peak)
        totals = self.totals + row * self.lanes
        with code.when(first_key > 0):
            factor = (old - shift).call("exp")
            totals.store(totals.load(self.lanes) * factor)
            with code.loop(0, self.breadth, self.lanes) as column:
                results = self.results + (row * self.breadth + column)
                results.store(results.load(self.lanes) * factor)
        total = code.variable(totals.load(self.lanes))
        with code.loop(first_key, stop, self.lanes) as key:
            gap = (scores + key).load(self.lanes) - shift
            # A subnormal weight adds nothing, and would slow each multiplication a hundredfold.
            power = (gap < math.log(np.finfo(self.dtype.numpy).tiny)).where(-math.inf, gap).call("exp")
            (scores + key).store(power)
            total.set(total.get() + power)
        totals.store(total.get())

    def _finish_row(self, emitter: Emitter, row: Value) -> None:
        total = (self.totals + row * self.lanes).load(self.lanes).fold(Value.__add__)
        factor = self.indices.normalizer(emitter, total)

        def finish(at: Emitter) -> None:
            value = (self.results + (row * self.breadth + at.bound[self.indices.e])).load(at.width) * factor
            at.store_epilogue(self.indices.root, value)

        self._along(emitter, self.indices.e, finish)
