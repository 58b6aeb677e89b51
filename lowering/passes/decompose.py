from __future__ import annotations

from devir.dialect.array import Array
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.op import Composite
from devir.dialect.writer import Writer
from devir.lowering.backend import backend_of
from devir.lowering.base import Pass
from devir.lowering.rewriting import inputs_of, rewrite_nodes


class Decompose(Pass, name="decompose"):
    """Replaces each composite op, such as softmax, by simpler ones, unless its device has a kernel for it."""

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, _decompose)


def _decompose(writer: Writer, node: Node) -> Array | None:
    if not isinstance(node.op, Composite) or backend_of(node).keeps(writer.graph, node):
        return None
    return node.op.decompose(*inputs_of(writer, node)).cast(node.type.dtype)
