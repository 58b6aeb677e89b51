from __future__ import annotations

from devir.dialect.module import Module
from devir.lowering.framework.manager import Upstream
from devir.lowering.passes.normalize.inline_calls import inline_where_possible


class Inline(Upstream, name="inline"):
    """MLIR's pass of this name, with its options, extended to functions that hold devir's ops.

    A call stays if its callee is recursive, has no body or is marked `no_inline`. A callee with devir's ops
    must also have only one block.
    """

    stable = True

    def run(self, module: Module) -> None:
        if not self.anchors:
            inline_where_possible(module)
        super().run(module)  # It also erases the private functions that nothing calls any more.
