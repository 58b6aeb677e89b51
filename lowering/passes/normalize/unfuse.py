from __future__ import annotations

from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass


class Unfuse(Pass, name="unfuse"):
    """Dissolves every `devir.fused`, so that IR from that stage can pass through the pipeline again."""

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        for fused in [op for op in function.entry_block if op.operation.name == "devir.fused"]:
            *body, terminator = fused.regions[0].blocks[0]
            for operation in body:
                operation.move_before(fused)
            for result, yielded in zip(fused.results, terminator.operands, strict=True):
                result.replace_all_uses_with(yielded)
            fused.erase()
