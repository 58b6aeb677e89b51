"""The outer loops of a GEMM, and the pointwise ops after it.

The right input comes in panels of columns. A work item multiplies a few rows by a group of panels that fits
the cache, and applies the epilogue to each tile while that is still in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from devir.dialect.definition.access import counters_in, known_stride, stride_of
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.emitter import prefetch_epilogue
from devir.lowering.backends.cpu.gemm import packing, tiles
from devir.lowering.backends.cpu.gemm.packing import GemmIndices
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.work import WorkItems, runs, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# The rows that use one chunk of a deep panel before the next chunk takes its place.
BAND_ROWS = 384
# From so many rows on, the work is ordered by halves of the rows. The kernels before and after share rows
# between threads too, so less then moves between the cores' caches.
MANY_ROWS = 96
# The most panels in a group, and chunks in a panel, that a schedule may ask for.
MAX_PARTS = 256


@dataclass(frozen=True)
class Piece:
    """The part of the left input that one tile multiplies at a time. `padding` stands for a row in a pad."""

    first_row: Value
    rows: Value
    first_segment: Value
    segments: Value
    first_step: Value
    steps: Value
    padding: Pointer | None


@dataclass(frozen=True)
class Panel:
    """What a piece is multiplied by, and where the sums go. The fields are those of `tiles.Operands`."""

    right: Pointer
    right_stride: Value
    result: Pointer
    result_stride: int
    accumulates: Value
    upcoming: Pointer
    upcoming_step: Value


class PanelKernel(CpuKernel):
    """A subclass has the inner loop."""

    takes_epilogue = True

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        if position == 2:
            return False
        at = GemmIndices(graph, anchor)
        *_, stored = graph.view_chain((at.left, at.right)[position], padded=True)
        # The other forms are read as whole words.
        offset, is_plain = stored.offset(graph), type(anchor.op) is PackedMatmul
        if position == 0:
            step = stride_of(offset, at.k)
            if stored.guards:
                short = sizes.at_most(at.k.extent, packing.MAX_PADDED_SEGMENT)
                return short and step == 1 and at.k not in counters_in(stored.guards)
            return step == 1 or (is_plain and step is not None)
        stride = stride_of(offset, at.depth)
        if stored.guards or stride is None or stride_of(offset, at.lane) != 1:
            return False
        # A panel with a long stride falls into few cache sets, so it pays to pack one that is read often.
        return stride == at.lane.extent or (is_plain and sizes.example(at.row.extent) <= 2 * tiles.MAX_ROWS)

    @staticmethod
    def takes_gate(graph: Graph, anchor: Node) -> bool:
        """It multiplies a panel of each half in turn, so each half must be whole panels."""
        panels, _, width = graph.type_of(anchor.inputs[1]).shape[-3:]
        return panels % 2 == 0 and panels * width == anchor.type.shape[-1]

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        anchor = self.anchor
        self.at = at = GemmIndices(fusion.graph, anchor)
        # With a gate, the columns and the panels are those of one half.
        self.halves = 2 if fusion.has_gate else 1
        self.rows, self.columns = at.row.extent, at.column.extent // self.halves
        self.panels, self.depth = at.panel.extent // self.halves, at.depth.extent
        self.width, self.lanes = sizes.example(at.lane.extent), self.target.lanes(anchor.type.dtype)
        self.left_dtype, self.dtype = (fusion.graph.type_of(value).dtype for value in anchor.inputs[:2])
        self.left, self.right = fusion.stored(at.left), fusion.stored(at.right)
        self.root = fusion.root_access(at.result)
        self.tile_rows, self.step = self.choose_tile(schedule)
        schedule.choose("tile_columns", self.width)  # The packed input fixes it.
        parts = sizes.minimum(sizes.floordiv(self.rows, self._many_rows()) + 1, 2)
        self.row_parts = schedule.choose_size("row_parts", parts, [1])
        # Those of each part.
        self.tiles = sizes.ceildiv(sizes.ceildiv(self.rows, self.tile_rows), self.row_parts)
        self.group = schedule.choose("panels_per_group", self._panels_per_group(), range(1, MAX_PARTS + 1))
        # The sums that wait between chunks are those of one panel.
        possible = range(1, MAX_PARTS + 1) if self.group == 1 else ()
        self.chunks = schedule.choose("chunks_per_panel", self._chunks_per_panel(), possible)
        self.extents = [at.batch.extent, self.row_parts, sizes.ceildiv(self.panels, self.group), self.tiles]

    def choose_tile(self, schedule: Schedule) -> tuple[int, tuple[int, int]]:
        """Gives its most rows, and the elements of a left row and the rows of a panel in each step."""
        raise NotImplementedError

    def multiplier(self, emitter: Emitter, piece: Piece) -> Callable[[Panel], None]:
        """Gets `piece` ready, and gives what multiplies it by a panel."""
        raise NotImplementedError

    def _many_rows(self) -> int:
        return MANY_ROWS

    @property
    def _cached_elements(self) -> int:
        return self.target.private_cache_bytes // self.dtype.itemsize // 4

    def _panels_per_group(self) -> int:
        """Groups save passes over the left input and the result, where those outgrow the cache."""
        rows, depth = (max(sizes.example(size), 1) for size in (self.rows, self.depth))
        is_cached = rows // sizes.example(self.row_parts) * (depth + self.width) <= self._cached_elements
        return 1 if is_cached else self._panels_that_fit()

    def _panels_that_fit(self) -> int:
        depth, panels = (max(sizes.example(size), 1) for size in (self.depth, self.panels))
        most = max(self._cached_elements // (depth * self.width * self.halves), 1)
        return -(-panels // -(-panels // most))

    def _chunks_per_panel(self) -> int:
        """A deep panel is taken in chunks, so that one chunk and the next fit the cache together."""
        panel_bytes = sizes.example(self.depth) * self.width * self.dtype.itemsize * self.halves
        if self.group > 1 or self.tiles == 1 or panel_bytes <= self.target.private_cache_bytes * 2 // 5:
            return 1
        return -(-panel_bytes * 4 // self.target.private_cache_bytes)

    @property
    def work(self) -> WorkItems:
        vectors = -(-self.width // self.lanes)
        cost = (self.depth + 16) * (
            self.halves * self.group * vectors * min(self.tile_rows, max(sizes.example(self.rows), 4))
        )
        return WorkItems(sizes.product(self.extents), cost)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code, at = emitter.code, self.at
        # Between chunks the sums of a band of tiles wait on the stack.
        band = BAND_ROWS // self.tile_rows if self.chunks > 1 else 1
        tile_size = self.halves * self.tile_rows * self.width
        sums = code.stack(self.anchor.type.dtype.compute, band * tile_size)
        zeros = (
            tiles.zeros(code, self.left_dtype, int(sizes.interval(at.k.extent)[1]))
            if self.left.guards
            else None
        )
        emitter = emitter.inner({at.lane: code.integer(0)})
        with (
            runs(emitter, begin, end, self.extents) as ((batch, part, group), start, stop),
            code.loop(start, stop, band) as first,
            code.loop(0, self.chunks) as chunk,
            code.loop(first, (first + band).least(stop)) as number,
        ):
            tile = sums + (number - first) * tile_size
            self._tile(emitter.inner({at.batch: batch}), part, group, number, chunk, tile, zeros)

    def _tile(
        self,
        emitter: Emitter,
        part: Value,
        group: Value,
        number: Value,
        chunk: Value,
        sums: Pointer,
        zeros: Pointer | None,
    ) -> None:
        """One chunk of the multiplication of a tile's rows with each panel of a group."""
        code, graph, at = emitter.code, emitter.graph, self.at
        rows, tile_count = emitter.integer(self.rows), emitter.integer(self.tiles)
        if at.chosen:
            emitter.element(at.chosen)  # The panels' addresses look it up.
        position, all_tiles = part * tile_count + number, tile_count * emitter.integer(self.row_parts)
        first = position * rows // all_tiles
        count = (position + 1) * rows // all_tiles - first
        # A chunk is some of the segments or, if there is only one, some of the steps in that.
        left_unit, right_unit = self.step
        extents = [
            emitter.integer(size) for size in (at.segment.extent, sizes.floordiv(at.k.extent, left_unit))
        ]
        spans, cut = [(code.integer(0), extent) for extent in extents], int(at.segment.extent == 1)
        spans[cut] = chunk * extents[cut] // self.chunks, (chunk + 1) * extents[cut] // self.chunks
        (first_segment, last_segment), (first_step, last_step) = spans
        segments, steps = last_segment - first_segment, last_step - first_step
        offset, length = (first_segment * extents[1] + first_step) * right_unit, segments * steps * right_unit
        multiply = self.multiplier(
            emitter, Piece(first, count, first_segment, segments, first_step, steps, zeros)
        )
        right_stride = emitter.integer(known_stride(self.right.offset(graph), at.depth))
        share, is_last = (
            tiles.prefetch_share(self.width * self.dtype.itemsize, tile_count),
            chunk.eq(self.chunks - 1),
        )
        last_panel = (group * self.group + self.group).least(emitter.integer(self.panels))
        with code.loop(group * self.group, last_panel) as panel:
            for half in range(self.halves):
                own = panel + emitter.integer(half * self.panels)
                upcoming = self._panel(
                    emitter, is_last.where(own + self.group, own), is_last.where(0, offset + length)
                )
                multiply(
                    Panel(
                        right=self._panel(emitter, own, offset),
                        right_stride=right_stride,
                        result=sums + half * self.tile_rows * self.width,
                        result_stride=self.width,
                        accumulates=chunk,
                        upcoming=upcoming.to(DType.uint8) + number * share * length,
                        upcoming_step=share,
                    )
                )
            with code.when(is_last), code.loop(0, count) as row:
                self._epilogue(
                    emitter.inner({at.row: first + row}), sums + row * self.width, panel * self.width
                )

    def addresses(self, emitter: Emitter, piece: Piece, segment: Value, row: Value | int = 0) -> Value:
        """Where `tiles.MAX_ROWS` rows of `piece` start, from `row` on, in one of its segments."""
        at = self.at
        place = emitter.inner(
            {at.segment: piece.first_segment + segment, at.k: piece.first_step * self.step[0]}
        )
        rows = place.along(at.row, piece.first_row + row, tiles.MAX_ROWS)
        return tiles.addresses(rows, self.left, piece.padding)

    def _panel(self, emitter: Emitter, panel: Value, depth: Value) -> Pointer:
        place = emitter.inner({self.at.panel: panel, self.at.depth: depth})
        return place.locate(emitter.inputs[self.right.value], self.right)[0]

    def _epilogue(self, emitter: Emitter, sums: Pointer, first: Value) -> None:
        column = self.at.column

        def finish(at: Emitter) -> None:
            prefetch_epilogue(at, self.root, self.at.row, self.tile_rows)
            own, size = sums + (at.bound[column] - first), self.tile_rows * self.width
            at.store_epilogue(self.root, *((own + half * size).load(at.width) for half in range(self.halves)))

        stop = (first + self.width).least(emitter.integer(self.columns))
        vector_loop(emitter, column, first, stop, self.lanes, self.columns, finish)
