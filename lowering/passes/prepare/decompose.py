from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Composite
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.backends.interface import backend_of
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import inputs_of, rewrite_nodes


class Decompose(Pass, name="decompose"):
    """Replaces each composite op, such as softmax, by simpler ones, unless its device has a kernel for it."""

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, _decompose)


def _decompose(builder: OpBuilder, node: Node) -> Array | None:
    if not isinstance(node.op, Composite) or backend_of(node).handles(builder.graph, node):
        return None
    return node.op.decompose(*inputs_of(builder, node)).cast(node.type.dtype)
