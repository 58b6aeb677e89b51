"""Applies a rule to each op of a function, with symbolic sizes at hand."""

from __future__ import annotations

from collections.abc import Callable

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.function.state import states_of
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.runtime import interrupts

Rule = Callable[[OpBuilder, Node], Array | None]


def rewrite_nodes(function: func.FuncOp, module: Module, rule: Rule) -> None:
    """Replace each op by what `rule` gives for it. The ops that a rule makes are offered to it in turn."""
    graph = Graph(function)
    builder = OpBuilder(graph, module.weights)
    pending = graph.nodes()[::-1]
    while pending:
        interrupts.poll()
        node = pending.pop()
        builder.move_to(node)
        builder.made.clear()
        replacement = rule(builder, node)
        if replacement is not None:
            builder.replace(node, replacement)
            pending += reversed(builder.made)
    builder.finish()


def inputs_of(builder: OpBuilder, node: Node) -> list[Array]:
    return [builder.wrap(value) for value in node.inputs]


def drop_unused_weights(module: Module) -> None:
    used: set[str] = set()

    def note(operation: ir.Operation) -> ir.WalkResult:
        if operation.name in ("devir.weight", "devir_host.weight"):
            used.add(operation.attributes["key"].value)
        return ir.WalkResult.ADVANCE

    for function in module.functions():
        function.walk(note)
        used.update(filter(None, states_of(function).values()))
    module.weights.keep_only(used)
