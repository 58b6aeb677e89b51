"""The kernel for a scan, scatter or sort."""

from __future__ import annotations

from devir.dialect.graph import Node
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.kernels.sort import NetworkFibers
from devir.lowering.backends.cpu.work import Grid, Work
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.loop_nest import Loop
from devir.lowering.codegen.scan_sort_scatter import FIBERS
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion


class FibersKernel:
    def __init__(self, fusion: Fusion, anchor: Node, module: KernelModule) -> None:
        has_network = NetworkFibers.suits(anchor, fusion.graph.type_of(anchor.inputs[0]).dtype)
        self.fibers = fibers = (NetworkFibers if has_network else FIBERS[type(anchor.op)])(fusion, anchor)
        loops = [Loop(counter, counter.extent) for counter in fibers.counters]
        side_by_side: Size = sizes.product(anchor.type.shape[fibers.dim + 1 :])
        across = loops.pop() if fibers.vectorizes and side_by_side != 1 else None
        self.grid = Grid(loops, across, module.target.lanes())

    @property
    def work(self) -> Work:
        return Work(self.grid.items, self.fibers.cost)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        self.grid.emit(emitter, begin, end, self.fibers.emit)
