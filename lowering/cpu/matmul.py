"""The kernel for a matrix product and the pointwise ops after it.

The right input comes in panels of columns. A work item multiplies a few rows by a group of panels that fits
the cache, and applies the epilogue to each tile while that is still in the first-level cache.
"""

from __future__ import annotations

from devir.dialect import sizes
from devir.dialect.graph import Node
from devir.lowering.cpu import tiles
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.packing import ProductIndices
from devir.lowering.cpu.target import private_cache_bytes
from devir.lowering.cpu.work import Work, runs, vector_loop
from devir.lowering.kernel.access import Access
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.pointers import Pointer
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope, known_stride
from devir.runtime.dtypes import DType


class MatmulKernel:
    def __init__(self, region: Region, anchor: Node, module: KernelModule) -> None:
        self.module, self.anchor = module, anchor
        self.at = at = ProductIndices(region.graph, anchor)
        self.rows, self.columns = at.row.extent, at.column.extent
        self.panels, self.depth = at.panel.extent, at.depth.extent
        self.width, self.dtype = sizes.example(at.lane.extent), region.graph.type_of(anchor.inputs[0]).dtype
        self.left, self.right = region.stored(at.left), region.stored(at.right)
        self.root = Access(region.root.result, region.root_index(anchor, at.result))
        self.tile_rows = tiles.tile_rows(module.target, self.dtype, self.width)
        self.tiles = sizes.ceildiv(self.rows, self.tile_rows)
        self.group = self._panels_per_group()
        self.extents = [at.batch.extent, sizes.ceildiv(self.panels, self.group), self.tiles]

    def _panels_per_group(self) -> int:
        """Groups save passes over the left input and the result, where those outgrow the cache."""
        rows, depth, panels = (max(sizes.example(size), 1) for size in (self.rows, self.depth, self.panels))
        budget = private_cache_bytes() // self.dtype.itemsize // 4
        if rows * (depth + self.width) <= budget:
            return 1
        return -(-panels // -(-panels // max(budget // (depth * self.width), 1)))

    @property
    def work(self) -> Work:
        vectors = -(-self.width // self.module.target.lanes(self.dtype))
        cost = (self.depth + 16) * (
            self.group * vectors * min(self.tile_rows, max(sizes.example(self.rows), 4))
        )
        return Work(sizes.product(self.extents), cost)

    def _possible_rows(self) -> list[int]:
        """Rows are shared evenly between tiles, so that none is left with too few to hide latency."""
        if not isinstance(self.rows, int):
            return list(range(1, int(min(self.tile_rows, sizes.interval(self.rows)[1])) + 1))
        return sorted(
            {
                self.rows // max(sizes.example(self.tiles), 1),
                sizes.example(sizes.ceildiv(self.rows, self.tiles)),
            }
        )

    def emit(self, scope: Scope, begin: Lanes, end: Lanes) -> None:
        code, graph, at = scope.code, scope.graph, self.at
        table = code.stack(DType.int64, tiles.MAX_ROWS * sizes.example(at.segment.extent))
        tile = code.stack(self.dtype.compute, self.tile_rows * self.width)
        zeros = self._zeros(scope) if self.left.guards else None
        scope = scope.inner(dict.fromkeys((at.k, at.depth, at.lane), code.integer(0)))
        rows, tile_count, depth = map(scope.integer, (self.rows, self.tiles, self.depth))
        left_step = scope.integer(known_stride(self.left.offset(graph), at.k))
        right_stride = scope.integer(known_stride(self.right.offset(graph), at.depth))
        share = tiles.prefetch_share(self.width * self.dtype.itemsize, tile_count)
        with (
            runs(scope, begin, end, self.extents) as ((batch, group), start, stop),
            code.loop(start, stop) as number,
        ):
            scope = scope.inner({at.batch: batch})
            first = number * rows // tile_count
            count = (number + 1) * rows // tile_count - first
            with code.loop(0, count) as row:
                self._locate_row(scope.inner({at.row: first + row}), table + row, zeros)
            first_panel = group * self.group
            with code.loop(
                first_panel, (first_panel + self.group).least(scope.integer(self.panels))
            ) as panel:
                product = tiles.Product(
                    left=table,
                    left_step=left_step,
                    right=self._panel(scope, panel),
                    right_stride=right_stride,
                    segments=scope.integer(at.segment.extent),
                    depth=scope.integer(at.k.extent),
                    result=tile,
                    result_stride=self.width,
                    upcoming=self._panel(scope, panel + self.group).to(DType.uint8) + number * share * depth,
                    upcoming_step=share,
                )
                tiles.multiply_rows(
                    self.module, count, self._possible_rows(), self.width, self.dtype, product
                )
                with code.loop(0, count) as row:
                    self._epilogue(
                        scope.inner({at.row: first + row}), tile + row * self.width, panel * self.width
                    )

    def _zeros(self, scope: Scope) -> Pointer:
        zeros = scope.code.stack(self.dtype, int(sizes.interval(self.at.k.extent)[1]))
        with scope.code.loop(0, scope.integer(self.at.k.extent)) as position:
            zeros[position] = 0
        return zeros

    def _locate_row(self, scope: Scope, entries: Pointer, zeros: Pointer | None) -> None:
        with scope.code.loop(0, scope.integer(self.at.segment.extent)) as segment:
            scope = scope.inner({self.at.segment: segment})
            address = scope.locate(scope.inputs[self.left.value], self.left)[0].address()
            inside = scope.active(self.left, varying=False)
            entries[segment * tiles.MAX_ROWS] = (
                inside.where(address, zeros.address()) if inside and zeros else address
            )

    def _panel(self, scope: Scope, panel: Lanes) -> Pointer:
        return scope.inner({self.at.panel: panel}).locate(scope.inputs[self.right.value], self.right)[0]

    def _epilogue(self, scope: Scope, sums: Pointer, first: Lanes) -> None:
        column = self.at.column

        def finish(at: Scope) -> None:
            at.supplied = {
                self.anchor.result: (sums + (at.bound[column] - first))
                .load(at.width)
                .cast(self.anchor.type.dtype)
            }
            at.store(self.root, at.element(self.root))

        stop = (first + self.width).least(scope.integer(self.columns))
        vector_loop(scope, column, first, stop, self.module.target.lanes(self.dtype), self.columns, finish)
