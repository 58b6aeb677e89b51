"""The kernel for a GEMM and the pointwise ops after it.

The right input comes in panels of columns. A work item multiplies a few rows by a group of panels that fits
the cache, and applies the epilogue to each tile while that is still in the first-level cache.
"""

from __future__ import annotations

from typing import ClassVar

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.access import counters_in, known_stride, stride_of
from devir.dialect.definition.op import Op
from devir.dialect.diagnostics import Invalid
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import PackedMatmul, PairedMatmul
from devir.dialect.ops.linear import Matmul
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.gemm import packing, tiles
from devir.lowering.backends.cpu.gemm.dots import Dot, dot_for
from devir.lowering.backends.cpu.gemm.packing import GemmIndices
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.cpu.work import WorkItems, runs, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# The tiles that use one chunk of a deep panel before the next chunk takes its place.
BAND = 64
# From so many rows on, the work is ordered by halves of the rows. The kernels before and after share rows
# between threads too, so less then moves between the cores' caches.
MANY_ROWS = 96
# The most panels in a group, and chunks in a panel, that a schedule may ask for.
MAX_PARTS = 256


class GemmKernel(CpuKernel, name="gemm"):
    computes: ClassVar[tuple[type[Op], ...]] = (PackedMatmul, PairedMatmul)
    prepares: ClassVar[tuple[type[Op], ...]] = (Matmul, Convolution)
    takes_epilogue = True

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array:
        target, (a, b) = target_of(builder.graph.function), inputs_of(builder, node)
        if isinstance(node.op, Convolution):
            return packing.pack_convolution(target, node.op, a, b)
        return packing.pack_matmul(target, a, b)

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
        self.tile = self.choose_tile()
        self.tile_rows = tiles.choose_rows(schedule, self.tile.rows(self.target, self.width))
        schedule.choose("tile_columns", self.width)  # The packed input fixes it.
        parts = sizes.minimum(sizes.floordiv(self.rows, MANY_ROWS) + 1, 2)
        self.row_parts = schedule.choose_size("row_parts", parts, [1])
        # Those of each part.
        self.tiles = sizes.ceildiv(sizes.ceildiv(self.rows, self.tile_rows), self.row_parts)
        self.group = schedule.choose("panels_per_group", self._panels_per_group(), range(1, MAX_PARTS + 1))
        # The sums that wait between chunks are those of one panel.
        possible = range(1, MAX_PARTS + 1) if self.group == 1 else ()
        self.chunks = schedule.choose("chunks_per_panel", self._chunks_per_panel(), possible)
        self.extents = [at.batch.extent, self.row_parts, sizes.ceildiv(self.panels, self.group), self.tiles]

    def choose_tile(self) -> tiles.Tile:
        is_paired = isinstance(self.anchor.op, PairedMatmul)
        return tiles.PlainTile(self.left_dtype, self.required_dot(DType.bfloat16) if is_paired else None)

    def required_dot(self, operand: DType) -> Dot:
        if (dot := dot_for(self.target, operand)) is None or self.width % self.lanes:
            raise self.packed_for_another(operand)
        return dot

    def packed_for_another(self, operand: DType) -> Invalid:
        return Invalid(
            f"was packed for a dot product of {operand} that {self.target.name} lacks; "
            "compile the model, or its IR from before --prepare-layouts"
        )

    def _panels_per_group(self) -> int:
        """Groups save passes over the left input and the result, where those outgrow the cache."""
        rows, depth, panels = (max(sizes.example(size), 1) for size in (self.rows, self.depth, self.panels))
        budget = self.target.private_cache_bytes // self.dtype.itemsize // 4
        if rows // sizes.example(self.row_parts) * (depth + self.width) <= budget:
            return 1
        return -(-panels // -(-panels // max(budget // (depth * self.width * self.halves), 1)))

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

    def _possible_rows(self) -> list[int]:
        """Rows are shared evenly between tiles, so that none is left with too few to hide latency."""
        if not isinstance(self.rows, int):
            return list(range(1, int(min(self.tile_rows, sizes.interval(self.rows)[1])) + 1))
        count = max(sizes.example(self.tiles * self.row_parts), 1)
        return sorted({self.rows // count, -(-self.rows // count)})

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code, at = emitter.code, self.at
        # Between chunks the sums of a band of tiles wait on the stack.
        band, tile_size = BAND if self.chunks > 1 else 1, self.halves * self.tile_rows * self.width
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
        left_unit, right_unit = self.tile.step
        extents = [
            emitter.integer(size) for size in (at.segment.extent, sizes.floordiv(at.k.extent, left_unit))
        ]
        spans, cut = [(code.integer(0), extent) for extent in extents], int(at.segment.extent == 1)
        spans[cut] = chunk * extents[cut] // self.chunks, (chunk + 1) * extents[cut] // self.chunks
        (first_segment, last_segment), (first_step, last_step) = spans
        offset = (first_segment * extents[1] + first_step) * right_unit
        length = (last_segment - first_segment) * (last_step - first_step) * right_unit
        table = code.stack(DType.int64, tiles.MAX_ROWS * sizes.example(at.segment.extent))
        with code.loop(first_segment, last_segment) as segment:
            place = emitter.inner({at.segment: segment, at.k: first_step * left_unit})
            addresses = tiles.addresses(place.along(at.row, first, tiles.MAX_ROWS), self.left, zeros)
            (table + (segment - first_segment) * tiles.MAX_ROWS).store(addresses)
        left_step = known_stride(self.left.offset(graph), at.k)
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
                operands = tiles.Operands(
                    left=table,
                    left_step=1 if left_step == 1 else emitter.integer(left_step),
                    right=self._panel(emitter, own, offset),
                    right_stride=right_stride,
                    segments=last_segment - first_segment,
                    depth=last_step - first_step,
                    result=sums + half * self.tile_rows * self.width,
                    result_stride=self.width,
                    accumulates=chunk,
                    upcoming=upcoming.to(DType.uint8) + number * share * length,
                    upcoming_step=share,
                )
                tiles.multiply_rows(
                    self.module, count, self._possible_rows(), self.width, self.tile, operands
                )
            with code.when(is_last), code.loop(0, count) as row:
                self._epilogue(
                    emitter.inner({at.row: first + row}), sums + row * self.width, panel * self.width
                )

    def _panel(self, emitter: Emitter, panel: Value, depth: Value) -> Pointer:
        place = emitter.inner({self.at.panel: panel, self.at.depth: depth})
        return place.locate(emitter.inputs[self.right.value], self.right)[0]

    def _epilogue(self, emitter: Emitter, sums: Pointer, first: Value) -> None:
        column = self.at.column

        def finish(at: Emitter) -> None:
            own, size = sums + (at.bound[column] - first), self.tile_rows * self.width
            at.store_epilogue(self.root, *((own + half * size).load(at.width) for half in range(self.halves)))

        stop = (first + self.width).least(emitter.integer(self.columns))
        vector_loop(emitter, column, first, stop, self.lanes, self.columns, finish)
