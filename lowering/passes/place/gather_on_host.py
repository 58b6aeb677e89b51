from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Constant, Copy, Weight
from devir.dialect.ops.indexing import Gather
from devir.dialect.symbolic import sizes
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import rewrite_nodes
from devir.lowering.placement.copies.attributes import REASON
from devir.lowering.placement.flow import describe_op
from devir.runtime.device import CPU, Device


class GatherOnHost(Pass, name="gather-on-host"):
    """Leaves in host memory each table that a gather on one of `devices` takes a part of.

    The host picks the rows, and only those are uploaded. Run `--elide-device-copies` afterwards, since the
    indices may have come from the host.
    """

    devices: tuple[Device, ...] = ()

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, self._rewrite)

    def _rewrite(self, builder: OpBuilder, node: Node) -> Array | None:
        table = table_of(builder.graph, node)
        if table is None or node.type.device == CPU or node.type.device not in self.devices:
            return None
        with builder.on(CPU):
            index = builder.emit(Copy(), builder.wrap(node.inputs[1]))
            rows = builder.emit(node.op, builder.emit(table.op), index)
        uploaded = builder.emit(Copy(), rows)
        why = f"memory_budget for {node.type.device} leaves the table of {describe_op(node.operation)} on cpu"
        index.value.owner.attributes[REASON] = ir.StringAttr.get(f"{why}, where its indices are needed")
        uploaded.value.owner.attributes[REASON] = ir.StringAttr.get(f"{why}, and these are the rows it takes")
        return uploaded


def table_of(graph: Graph, node: Node) -> Node | None:
    """The weight that `node` gathers from, if it is larger than what is taken."""
    table = graph.node(node.inputs[0]) if isinstance(node.op, Gather) else None
    if table is None or not isinstance(table.op, Constant | Weight):
        return None
    return table if sizes.example(node.type.numel) < sizes.example(table.type.numel) else None
