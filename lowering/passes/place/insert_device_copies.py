from __future__ import annotations

from devir.dialect.mlir import func, ir, rewrite
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.lowering.framework.passes import Pass
from devir.lowering.placement import flow
from devir.lowering.placement.copies.attributes import make_copy


class InsertDeviceCopies(Pass, name="insert-device-copies"):
    """Copies each operand that is on another device than its op, at most once for each destination.

    A copy that the program already has is used, and moved up if it comes too late.

        %0 = "devir.add"(%x, %y) : (!gpu, !host) -> !gpu

    becomes

        %c = "devir.copy"(%y) {devir.reason = "add runs on cuda:0 and needs ..."} : (!host) -> !gpu
        %0 = "devir.add"(%x, %c) : (!gpu, !gpu) -> !gpu
    """

    stable = True

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        operations = nested_operations(function.operation)
        copies: dict[tuple[ir.Value, ir.Type, ir.Block], ir.Value] = {}
        for copy in operations:
            if copy.name == flow.COPY:
                copies.setdefault((copy.operands[0], copy.result.type, copy.block), copy.result)
        # MLIR's own test of order takes linear time after an insertion.
        reached: set[ir.Value] = set()

        def note_copy(copy: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            reached.add(copy.result)
            return True

        def copy_operands(view: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            operation, unchanged = view.operation, True
            if (device := flow.runs_on(operation)) is None:
                return unchanged
            for position, value in enumerate(list(operation.operands)):
                source = flow.device_in(value.type)
                if source is None or source == device:
                    continue
                key = (value, flow.on_device(value.type, device), operation.block)
                if key not in copies:
                    reason = (
                        f"{flow.describe_op(operation)} runs on {device} and needs "
                        f"{flow.describe_value(value)}, which is on {source}"
                    )
                    copies[key] = make_copy(value, device, reason, operation)
                elif copies[key] not in reached:
                    copies[key].owner.move_before(operation)
                reached.add(copies[key])
                operation.operands[position], unchanged = copies[key], False
            return unchanged

        patterns = rewrite.RewritePatternSet()
        for name in {operation.name for operation in operations} - flow.CREATIONS:
            patterns.add(name, note_copy if name == flow.COPY else copy_operands)
        rewrite.walk_and_apply_patterns(function, patterns.freeze())
