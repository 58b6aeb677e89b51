"""The kernel for a scan, scatter or sort."""

from __future__ import annotations

from devir.dialect import sizes
from devir.dialect.graph import Node
from devir.dialect.sizes import Size
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.sorting import NetworkLines
from devir.lowering.cpu.work import Grid, Work
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.lines import LINES
from devir.lowering.kernel.nest import Loop
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope


class LinesKernel:
    def __init__(self, region: Region, anchor: Node, module: KernelModule) -> None:
        has_network = NetworkLines.suits(anchor, region.graph.type_of(anchor.inputs[0]).dtype)
        self.lines = lines = (NetworkLines if has_network else LINES[type(anchor.op)])(region, anchor)
        loops = [Loop(counter, counter.extent) for counter in lines.counters]
        side_by_side: Size = sizes.product(anchor.type.shape[lines.dim + 1 :])
        across = loops.pop() if lines.vectorizes and side_by_side != 1 else None
        self.grid = Grid(loops, across, module.target.lanes())

    @property
    def work(self) -> Work:
        return Work(self.grid.items, self.lines.cost)

    def emit(self, scope: Scope, begin: Lanes, end: Lanes) -> None:
        self.grid.emit(scope, begin, end, self.lines.emit)
