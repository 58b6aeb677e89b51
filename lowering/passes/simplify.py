from __future__ import annotations

from collections.abc import Hashable

from devir.dialect.array import Array
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops.creation import Constant
from devir.dialect.writer import Writer
from devir.lowering.algebra import RULES
from devir.lowering.base import Pass
from devir.lowering.folding import fold
from devir.lowering.rewriting import drop_unused_weights, rewrite_nodes


class Simplify(Pass, name="simplify"):
    """Folds constants, merges repeated ops and chains of views, and erases what has no use.

    It never looks across a change of device, so it neither makes nor hides a mismatch.
    """

    def run(self, module: Module) -> None:
        super().run(module)
        drop_unused_weights(module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        seen: dict[Hashable, Node] = {}

        def simplify(writer: Writer, node: Node) -> Array | None:
            graph = writer.graph
            tensors = [value for value in node.inputs if not graph.is_scalar(value)]
            if all(graph.type_of(value).device == node.type.device for value in tensors):
                for rule in (*RULES, fold):
                    if (simpler := rule(writer, node)) is not None:
                        return simpler
            # Open ops stay apart, since placement may want them on different devices.
            if isinstance(node.op, Constant) or node.type.device is None:
                return None
            inputs = (
                value if (known := graph.constant(value)) is None else repr(known) for value in node.inputs
            )
            first = seen.setdefault((node.op, node.type, *inputs), node)
            return None if first is node else writer.wrap(first.result)

        rewrite_nodes(function, module, simplify)
