"""The kernel for a matrix product and the pointwise ops after it.

The right input comes in panels of columns. A work item multiplies a few rows by a group of panels that fits
the cache, and applies the epilogue to each tile while that is still in the first-level cache.
"""

from __future__ import annotations

from devir.dialect import sizes
from devir.dialect.array import Array
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.linear import PackedMatmul
from devir.dialect.ops.views import broadcast_index, unflatten
from devir.dialect.sizes import Counter, Size
from devir.lowering.cpu import tiles
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.target import Target, private_cache_bytes
from devir.lowering.cpu.work import Work, runs, vector_loop
from devir.lowering.kernel.access import Access, counting, loops_of, view_chain
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.pointers import Pointer
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope, known_stride
from devir.runtime.dtypes import DType


def pack(target: Target, a: Array, b: Array) -> Array:
    """`a @ b` as a `packed_matmul`."""
    if b.rank == 2 and a.rank > 2:
        rows = a.reshape(sizes.product(a.shape[:-1]), a.shape[-1])
        return pack(target, rows, b).reshape(*a.shape[:-1], b.shape[-1])
    *batch, depth, columns = b.shape
    width = tiles.panel_width(target, b.dtype, columns)
    count = sizes.ceildiv(columns, width)
    panels = b.pad(-1, 0, count * width - columns).reshape(*batch, depth, count, width).transpose(-3, -2)
    return a.writer.emit(PackedMatmul(columns), a, panels)


def reads_in_place(graph: Graph, node: Node, position: int) -> bool:
    value = node.inputs[position]
    shape = graph.type_of(value).shape
    index = counting("i", shape)
    *_, stored = view_chain(graph, Access(value, index))
    steps = [
        sizes.coefficient(stored.offset(graph), counter) for at in index[-2:] for counter in loops_of((at,))
    ]
    if position == 0:
        return shape[-1] == 1 or steps[-1] is not None
    if None in steps or steps[-1] != 1:
        return False
    # A panel with a long stride falls into few cache sets, so it pays to pack one that is read often.
    return steps[0] == shape[-1] or sizes.example(node.type.shape[-2]) <= 2 * tiles.MAX_ROWS


class MatmulKernel:
    def __init__(self, region: Region, anchor: Node, module: KernelModule) -> None:
        self.region, self.module, self.anchor = region, module, anchor
        graph, target = region.graph, module.target
        left, right = anchor.inputs
        *batch, self.rows, self.columns = anchor.type.shape
        self.panels, self.depth, width = graph.type_of(right).shape[-3:]
        assert isinstance(width, int)
        self.width, self.dtype = width, anchor.type.dtype
        self.batch, self.row = Counter("batch", sizes.product(batch)), Counter("row", self.rows)
        self.panel, self.column = Counter("panel", self.panels), Counter("column", self.columns)
        self.k = Counter("k", self.depth)
        k = 0 if self.depth == 1 else self.k.expr
        batch_index = unflatten(self.batch.expr, tuple(batch))

        def stored(value: ir.Value, *index: Size) -> Access:
            shape = graph.type_of(value).shape
            return region.stored(Access(value, (*broadcast_index(batch_index, shape[: -len(index)]), *index)))

        self.left = stored(left, self.row.expr, k)
        self.right = stored(right, self.panel.expr, k, 0)
        index = region.root_index(anchor, (*batch_index, self.row.expr, self.column.expr))
        self.root = Access(region.root.result, index)
        self.tile_rows = tiles.tile_rows(target, self.dtype, width)
        self.tiles = sizes.ceildiv(self.rows, self.tile_rows)
        self.group = self._panels_per_group()
        self.extents = [self.batch.extent, sizes.ceildiv(self.panels, self.group), self.tiles]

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
        code, graph = scope.code, scope.graph
        table = code.stack(DType.int64, tiles.MAX_ROWS)
        tile = code.stack(self.dtype.compute, self.tile_rows * self.width)
        scope = scope.inner({self.k: code.integer(0)})
        rows, tile_count = scope.integer(self.rows), scope.integer(self.tiles)
        left_step, right_stride = (
            scope.integer(known_stride(access.offset(graph), self.k)) for access in (self.left, self.right)
        )
        panel_bytes = self.width * self.dtype.itemsize
        # Each tile prefetches its share of the panel that follows, so the weights arrive while it computes.
        share = (code.integer(panel_bytes - 1) // tile_count + 1).least(128)
        with (
            runs(scope, begin, end, self.extents) as ((batch, group), start, stop),
            code.loop(start, stop) as number,
        ):
            scope = scope.inner({self.batch: batch})
            first = number * rows // tile_count
            count = (number + 1) * rows // tile_count - first
            with code.loop(0, count) as row:
                at = scope.inner({self.row: first + row})
                table[row] = at.locate(at.inputs[self.left.value], self.left)[0].address()
            first_panel = group * self.group
            with code.loop(
                first_panel, (first_panel + self.group).least(scope.integer(self.panels))
            ) as panel:
                right, upcoming = (self._panel(scope, at) for at in (panel, panel + self.group))
                depth = scope.integer(self.depth)
                upcoming = upcoming.to(DType.uint8) + number * share * depth
                product = tiles.Product(
                    table, left_step, right, right_stride, 1, depth, tile, self.width, 0, upcoming, share
                )
                tiles.multiply(
                    self.module, code, count, self._possible_rows(), self.width, self.dtype, product
                )
                with code.loop(0, count) as row:
                    self._epilogue(
                        scope.inner({self.row: first + row}), tile + row * self.width, panel * self.width
                    )

    def _panel(self, scope: Scope, panel: Lanes) -> Pointer:
        return scope.inner({self.panel: panel}).locate(scope.inputs[self.right.value], self.right)[0]

    def _epilogue(self, scope: Scope, sums: Pointer, first: Lanes) -> None:
        def finish(at: Scope) -> None:
            value = (sums + (at.bound[self.column] - first)).load(at.width)
            at.supplied = {self.anchor.result: value.cast(self.dtype)}
            at.store(self.root, at.element(self.root))

        stop = (first + self.width).least(scope.integer(self.columns))
        vector_loop(
            scope, self.column, first, stop, self.module.target.lanes(self.dtype), self.columns, finish
        )
