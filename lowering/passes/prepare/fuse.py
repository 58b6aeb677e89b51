from __future__ import annotations

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Role
from devir.dialect.diagnostics import CompileError
from devir.dialect.function.state import writes_of
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Full
from devir.dialect.ops.indexing import CheckedIndex, Gather, Scatter
from devir.dialect.ops.views import Reshape, Stored
from devir.lowering.backends.interface import anchor_kernel, backend_of
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.grouping import group_nodes
from devir.lowering.fusion.legality import Group
from devir.lowering.passes.normalize.resolve_sizes import detach_sizes


class Fuse(Pass, name="fuse"):
    """Wraps ops in `devir.fused` regions, each of which becomes one kernel.

    Views and fills join every kernel that reads them. A pointwise op joins its one consumer unless that
    would repeat much work, a reduction joins the consumer of its rows, and a matmul takes the pointwise
    ops after it as its epilogue. An op with several consumers may join the first, as a further result.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        builder = OpBuilder(Graph(function), module.weights)
        detach_sizes(builder)
        _give_results_their_own_memory(builder)
        if writes_of(function):
            _check_indices_apart(builder)
        builder.finish()
        graph = builder.graph
        for node in graph.nodes():
            _check_ready(graph, node)
        fusions = [(group.results, _wrap(group)) for group in group_nodes(graph, anchor_kernel)]
        for results, fused in fusions:
            for node, result in zip(results, fused.results, strict=True):
                node.result.replace_all_uses_with(result)
        OpBuilder(graph, module.weights).finish()


def _check_ready(graph: Graph, node: Node) -> None:
    if node.op.role is Role.BUFFER:
        return
    backend_of(node)  # It refuses an op without a device.
    for value in node.inputs:
        if graph.is_scalar(value) and not isinstance(node.op, Full):
            remedy = "run --replace-mul-tensor-with-mul-and-full first"
        elif not graph.is_scalar(value) and graph.type_of(value).device != node.type.device:
            remedy = "run --insert-device-copies first"
        else:
            continue
        raise CompileError.at(
            node.location, f"'{node.op.full_name}' op cannot read one of its inputs; {remedy}"
        )


def _give_results_their_own_memory(builder: OpBuilder) -> None:
    graph, terminator = builder.graph, builder.graph.block.operations[-1]
    returned: set[ir.Value] = set()
    # What is written to an argument comes first, so that it keeps the value that may be computed in place.
    writes = writes_of(graph.function)
    for position, value in sorted(enumerate(graph.returned()), key=lambda item: item[0] not in writes):
        node = graph.node(value)
        is_stored = isinstance(value, ir.BlockArgument) or (
            node is not None and not node.inputs and node.op.role is Role.BUFFER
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


def _wrap(group: Group) -> ir.Operation:
    root = group.results[0]
    with root.location, ir.InsertionPoint(root.operation):
        fused = ir.Operation.create("devir.fused", [node.result.type for node in group.results], regions=1)
        copies: dict[ir.Value, ir.Value] = {}
        with ir.InsertionPoint(fused.regions[0].blocks.append()):
            for node in reversed(group.members):
                clone = node.operation.clone()
                for position, value in enumerate(node.inputs):
                    clone.operands[position] = copies.get(value, value)
                copies[node.result] = clone.result
            ir.Operation.create("devir.yield", [], [copies[node.result] for node in group.results])
    return fused
