"""Applies a rule to each op of a function, with symbolic sizes at hand."""

from __future__ import annotations

from collections.abc import Callable

from devir.dialect.array import Array
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.state import states_of
from devir.dialect.writer import Writer

Rule = Callable[[Writer, Node], Array | None]


def rewrite_nodes(function: func.FuncOp, module: Module, rule: Rule) -> None:
    """Replace each op by what `rule` gives for it. The ops that a rule makes are offered to it in turn."""
    graph = Graph(function)
    writer = Writer(graph, module.weights)
    pending = graph.nodes()[::-1]
    while pending:
        node = pending.pop()
        writer.move_to(node)
        writer.made.clear()
        replacement = rule(writer, node)
        if replacement is not None:
            writer.replace(node, replacement)
            pending += reversed(writer.made)
    writer.finish()


def inputs_of(writer: Writer, node: Node) -> list[Array]:
    return [writer.wrap(value) for value in node.inputs]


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
