"""The kernels for scans, scatters and sorts."""

from __future__ import annotations

from typing import ClassVar

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.indexing import Scatter
from devir.dialect.ops.internal import PartialArgsort
from devir.dialect.ops.ordering import Argsort, Scan
from devir.dialect.ops.views import Slice
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.kernels.sort import NetworkFibers, sort_partly
from devir.lowering.backends.cpu.work import Grid, WorkItems
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.scan_sort_scatter import ArgsortFibers, Fibers, ScanFibers, ScatterFibers
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop


class _FibersKernel(CpuKernel):
    fibers_type: ClassVar[type[Fibers]]

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        return True

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.fibers = fibers = self.fibers_type(fusion)
        loops = [Loop(counter, counter.extent) for counter in fibers.counters]
        side_by_side: Size = sizes.product(self.anchor.type.shape[fibers.dim + 1 :])
        across = loops.pop() if fibers.vectorizes and side_by_side != 1 else None
        self.grid = Grid(loops, across, schedule.choose("vector_width", self.target.lanes() if across else 1))

    @property
    def work(self) -> WorkItems:
        return WorkItems(self.grid.items, self.fibers.cost)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        self.grid.emit(emitter, begin, end, self.fibers.emit)


class ScanKernel(_FibersKernel, name="scan"):
    computes, fibers_type = (Scan,), ScanFibers


class ScatterKernel(_FibersKernel, name="scatter"):
    computes, fibers_type = (Scatter,), ScatterFibers


class SortingNetworkKernel(_FibersKernel, name="sorting_network"):
    computes, fibers_type = (Argsort,), NetworkFibers

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        assert isinstance(anchor.op, Argsort)
        is_last = sizes.product(anchor.type.shape[anchor.op.dim + 1 :]) == 1
        return is_last and graph.type_of(anchor.inputs[0]).dtype.itemsize <= 4


class HeapSortKernel(_FibersKernel, name="heap_sort"):
    computes, prepares, fibers_type = (Argsort, PartialArgsort), (Slice,), ArgsortFibers

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        assert isinstance(node.op, Slice)
        return sort_partly(builder, node.op, node.inputs[0])
