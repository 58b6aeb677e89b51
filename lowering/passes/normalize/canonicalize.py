from __future__ import annotations

import contextlib

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops import creation, views
from devir.dialect.ops.pointwise import arithmetic
from devir.lowering.framework.manager import OUR_ANCHORS, Upstream
from devir.lowering.framework.rewrite import inputs_of, rewrite_nodes
from devir.lowering.passes.normalize.resolve_sizes import detach_sizes
from devir.lowering.passes.normalize.simplify import simplified

_OWN_INVERSES = (arithmetic.Neg, arithmetic.BitwiseNot, views.Flip)


class Canonicalize(Upstream, name="canonicalize"):
    """MLIR's pass of this name, with its options, extended to devir's ops.

    It folds constants and static sizes, merges chains of views, drops ops that change nothing, such as a
    multiplication by 1, and erases what has no use. No value changes its type or its device, and weights are
    left alone.

    ```mlir
    %0 = "devir.permute"(%x) {dims = [1, 0]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
    %1 = "devir.permute"(%0) {dims = [1, 0]} : (tensor<3x2xf32>) -> tensor<2x3xf32>   // replaced by %x
    ```
    """

    stable = True

    def run(self, module: Module) -> None:
        super().run(module)  # It folds the scalars that devir's ops read.
        if self.anchors in OUR_ANCHORS:
            # Without their data no weight is folded, so the IR still goes with the same file of weights.
            weightless = Module(module.mlir)
            for function in filter(_is_analysable, module.functions()):
                detach_sizes(OpBuilder(Graph(function), weightless.weights))
                rewrite_nodes(function, weightless, _canonical)
            super().run(module)


def _is_analysable(function: func.FuncOp) -> bool:
    """A function may have branches, or types that devir does not know."""
    with contextlib.suppress(CompileError):
        return len(function.body.blocks) == 1 and bool(Graph(function))
    return False


def _canonical(builder: OpBuilder, node: Node) -> Array | None:
    if node.requirements:  # They would be lost with the op.
        return None
    with contextlib.suppress(CompileError):  # It is raised for the data of a weight.
        for rule in (_unchanged_input, simplified):
            if (new := rule(builder, node)) is not None and new.value.type == node.result.type:
                return new
    return None


def _unchanged_input(builder: OpBuilder, node: Node) -> Array | None:
    """Other passes of `devir.compile` see to these cases."""
    op, graph, inputs = node.op, builder.graph, inputs_of(builder, node)
    if isinstance(op, creation.Copy) and node.type.device is not None:
        return inputs[0]
    if isinstance(op, arithmetic.MulTensor):
        return next((x for x, other in (inputs, inputs[::-1]) if graph.constant(other.value) == 1), None)
    source = graph.node(node.inputs[0]) if isinstance(op, _OWN_INVERSES) else None
    if source and source.op == op and source.type == node.type:
        return builder.wrap(source.inputs[0])
    return None
