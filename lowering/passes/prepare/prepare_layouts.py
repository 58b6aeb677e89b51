from __future__ import annotations

from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.backends.interface import backend_of
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import rewrite_nodes


class PrepareLayouts(Pass, name="prepare-layouts"):
    """Rewrites ops to take their inputs in the layout that their device's kernels want.

    On the CPU, the right input of a matmul is cut into panels. That is written as ordinary views, so
    `--simplify` then packs a weight once, while any other input is packed by the kernel that makes it.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, lambda builder, node: backend_of(node).prepare(builder, node))
