from __future__ import annotations

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.function.state import writes_of
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.indexing import CheckedIndex, Gather, Scatter
from devir.dialect.ops.views import Reshape, Stored
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.grouping import STANDALONE, group_nodes
from devir.lowering.passes.normalize.resolve_sizes import detach_sizes


class Fuse(Pass, name="fuse"):
    """Wraps ops in `devir.fused` regions, each of which becomes one kernel with one result.

    Views and fills join every kernel that reads them. A pointwise op joins its one consumer unless that
    would repeat much work, a reduction joins the consumer of its rows, and a matmul takes the pointwise
    ops after it as its epilogue.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        builder = OpBuilder(Graph(function), module.weights)
        detach_sizes(builder)
        _give_results_their_own_memory(builder)
        if writes_of(function):
            _check_indices_apart(builder)
        builder.finish()
        graph = Graph(function)
        regions = [(members[-1], _wrap(members)) for members in group_nodes(graph)]
        for root, fused in regions:
            root.result.replace_all_uses_with(fused.result)
        OpBuilder(graph, module.weights).finish()


def _give_results_their_own_memory(builder: OpBuilder) -> None:
    graph, terminator = builder.graph, builder.graph.block.operations[-1]
    returned: set[ir.Value] = set()
    # What is written to an argument comes first, so that it keeps the value that may be computed in place.
    writes = writes_of(graph.function)
    for position, value in sorted(enumerate(graph.returned()), key=lambda item: item[0] not in writes):
        node = graph.node(value)
        is_stored = isinstance(value, ir.BlockArgument) or (
            node is not None and not node.inputs and isinstance(node.op, STANDALONE)
        )
        if not graph.is_scalar(value) and (is_stored or value in returned):
            x = builder.wrap(value)
            builder.position, builder.location, builder.device = terminator, terminator.location, x.device
            terminator.operands[position] = builder.emit(Reshape(x.shape), x).value
        returned.add(value)


def _check_indices_apart(builder: OpBuilder) -> None:
    """Give each gather's check of its indices a kernel, which can run before a scatter writes in place."""
    nodes = builder.graph.nodes()
    if not any(isinstance(node.op, Scatter) for node in nodes):
        return
    for node in nodes:
        if not isinstance(node.op, Gather):
            continue
        builder.move_to(node)
        x, index = inputs_of(builder, node)
        source = builder.graph.node(index.value)
        if source is None or not isinstance(source.op, Stored):
            checked = builder.emit(CheckedIndex(x.shape[node.op.dim]), index)
            node.operation.operands[1] = builder.emit(Stored(), checked).value


def _wrap(members: list[Node]) -> ir.Operation:
    root = members[-1]
    with root.location, ir.InsertionPoint(root.operation):
        fused = ir.Operation.create("devir.fused", [root.result.type], regions=1)
        copies: dict[ir.Value, ir.Value] = {}
        with ir.InsertionPoint(fused.regions[0].blocks.append()):
            for node in members:
                clone = node.operation.clone()
                for position, value in enumerate(node.inputs):
                    clone.operands[position] = copies.get(value, value)
                copies[node.result] = clone.result
            ir.Operation.create("devir.yield", [], [copies[root.result]])
    return fused
