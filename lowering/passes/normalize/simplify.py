from __future__ import annotations

from collections.abc import Hashable

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops.creation import Constant
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import Rule, drop_unused_weights, rewrite_nodes
from devir.lowering.simplify.algebra import RULES
from devir.lowering.simplify.folding import Folder


class Simplify(Pass, name="simplify"):
    """Folds constants, merges repeated ops and chains of views, and erases what has no use.

    It never looks across a change of device, so it neither makes nor hides a mismatch.
    """

    def run(self, module: Module) -> None:
        super().run(module)
        drop_unused_weights(module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        seen: dict[Hashable, Node] = {}
        folder = Folder()

        def simplify(builder: OpBuilder, node: Node) -> Array | None:
            graph = builder.graph
            if (simpler := simplified(builder, node, folder)) is not None:
                return simpler
            # Open ops stay apart, since placement may want them on different devices.
            if isinstance(node.op, Constant) or node.type.device is None:
                return None
            inputs = (
                value if (known := graph.constant(value)) is None else repr(known) for value in node.inputs
            )
            first = seen.setdefault((node.op, node.type, *inputs), node)
            return None if first is node else builder.wrap(first.result)

        rewrite_nodes(function, module, simplify)


def simplified(builder: OpBuilder, node: Node, folder: Folder | None = None) -> Array | None:
    graph = builder.graph
    tensors = [value for value in node.inputs if not graph.is_scalar(value)]
    if all(graph.type_of(value).device == node.type.device for value in tensors):
        rules: tuple[Rule, ...] = (*RULES, folder or Folder())
        for rule in rules:
            if (simpler := rule(builder, node)) is not None:
                return simpler
    return None
