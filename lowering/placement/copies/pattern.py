"""What the rewrite patterns on `devir.copy` share."""

from __future__ import annotations

from devir.dialect.builders.op_builder import erase_unused
from devir.dialect.mlir import func, ir, rewrite
from devir.lowering.placement import flow
from devir.runtime.device import Device


class CopyPattern:
    """One sweep over a function's copies.

    The walking driver does not let a pattern erase other ops than its root. So `rewrite` only redirects uses,
    and what that leaves unused is erased afterwards. Ops that were unused before are not its business.
    """

    def __init__(self) -> None:
        self._copies: list[ir.Value] = []
        self._replaced: list[ir.Value] = []

    def rewrite(self, copy: ir.Operation) -> None:
        raise NotImplementedError

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new)
        self._replaced.append(old)

    def apply(self, function: func.FuncOp) -> bool:
        """Whether anything was replaced."""

        def match(copy: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            before = len(self._replaced)
            self._copies.append(copy.result)
            self.rewrite(copy.operation)
            return len(self._replaced) == before

        patterns = rewrite.RewritePatternSet()
        patterns.add(flow.COPY, match)
        rewrite.walk_and_apply_patterns(function, patterns.freeze())
        erase_unused(filter(None, map(flow.producer, self._copies + self._replaced)))
        return bool(self._replaced)


def remake(
    operation: ir.Operation, device: Device, before: ir.Operation, x: ir.Value | None = None
) -> ir.Value:
    """The same op on `device`, reading `x` in place of its first operand."""
    clone = operation.clone(ir.InsertionPoint(before))
    if x is not None:
        clone.operands[0] = x
    clone.result.set_type(flow.on_device(clone.result.type, device))
    return clone.result
