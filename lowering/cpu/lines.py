"""The kernel for a scan, scatter or sort."""

from __future__ import annotations

from devir.dialect import sizes
from devir.dialect.array import Array
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.ordering import Argsort, PartialArgsort
from devir.dialect.ops.views import Slice
from devir.dialect.sizes import Size
from devir.dialect.writer import Writer
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.work import Grid, Work
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.lines import LINES
from devir.lowering.kernel.nest import Loop
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope


class LinesKernel:
    def __init__(self, region: Region, anchor: Node, module: KernelModule) -> None:
        self.lines = lines = LINES[type(anchor.op)](region, anchor)
        loops = [Loop(counter, counter.extent) for counter in lines.counters]
        side_by_side: Size = sizes.product(anchor.type.shape[lines.dim + 1 :])
        across = loops.pop() if lines.vectorizes and side_by_side != 1 else None
        self.grid = Grid(loops, across, module.target.lanes())

    @property
    def work(self) -> Work:
        return Work(self.grid.items, self.lines.cost)

    def emit(self, scope: Scope, begin: Lanes, end: Lanes) -> None:
        self.grid.emit(scope, begin, end, self.lines.emit)


def sort_partly(writer: Writer, op: Slice, positions: ir.Value) -> Array | None:
    """For a slice from the start of a sort that nothing else reads, as `topk` makes."""
    sort = writer.graph.node(positions)
    if sort is None or type(sort.op) is not Argsort or len(list(positions.uses)) > 1:
        return None
    if (op.dim, op.start, op.step) != (sort.op.dim, 0, 1) or not isinstance(op.length, int):
        return None
    return writer.emit(PartialArgsort(op.dim, sort.op.descending, op.length), writer.wrap(sort.inputs[0]))
