"""The ops on sizes, and those that hold the ops of a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.definition.op import checked_dim
from devir.dialect.definition.structural import Condition, Index, StructuralOp, Tensor
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ext, ir


class Dim(StructuralOp, name="devir.dim"):
    """The size of dimension `dim`. It reads no data, so it is on no device."""

    result_kinds, traits, internal = ("index",), (ext.Pure,), False
    tensor: Tensor
    dim: int

    def check(self, operation: ir.Operation) -> None:
        checked_dim(self.dim, self.tensor.type.rank)


class Check(StructuralOp, name="devir.check"):
    """Rejects the call unless the condition holds. Each `{}` in `message` shows the next `index` operand."""

    internal = False
    condition: Condition
    shown: Sequence[Index]
    message: str

    @property
    def parts(self) -> list[str]:
        return self.message.split("{}")

    def check(self, operation: ir.Operation) -> None:
        if len(self.parts) != len(self.shown) + 1:
            raise Invalid("needs one index operand after the condition for each {} in its message")


class Fused(StructuralOp, name="devir.fused"):
    """Ops that become one kernel."""

    result_kinds, traits, has_body = ("tensor",), (ext.Pure,), True

    def check(self, operation: ir.Operation) -> None:
        blocks = operation.regions[0].blocks if len(operation.regions) == 1 else []
        body = list(blocks[0].operations) if len(blocks) == 1 and not blocks[0].arguments else []
        if (
            len(body) < 2
            or body[-1].name != Yield.name
            or len(body[-1].operands) != 1
            or list(body[-1].operands) != list(body[-2].results)
        ):
            raise Invalid("needs one block without arguments, which yields the result of its last op")
        if body[-1].operands[0].type != operation.result.type:
            raise Invalid("needs the result type that its body yields")


class Yield(StructuralOp, name="devir.yield"):
    """Ends a `devir.fused`."""

    traits = (ir.IsTerminatorTrait,)
    value: Tensor
