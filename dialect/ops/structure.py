"""The ops on sizes, and those that hold the ops of a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.definition.codec import read_attribute
from devir.dialect.definition.op import checked_dim
from devir.dialect.definition.structural import Condition, Index, StructuralOp, Tensor
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ext, ir

# The attribute of a `devir.fused` that names its kernel and that kernel's settings.
SCHEDULE = "devir.schedule"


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
    """Ops that become one kernel. Its first result is that of the last op, and any others have one type."""

    result_kinds, traits, has_body, has_further_results = ("tensor",), (ext.Pure,), True, True

    def check(self, operation: ir.Operation) -> None:
        blocks = operation.regions[0].blocks if len(operation.regions) == 1 else []
        body = list(blocks[0].operations) if len(blocks) == 1 and not blocks[0].arguments else []
        yielded = list(body[-1].operands) if len(body) > 1 and body[-1].name == Yield.name else []
        if not yielded or yielded[:1] != list(body[-2].results):
            raise Invalid("needs one block without arguments, which yields the result of its last op")
        if [value.type for value in yielded] != list(operation.results.types):
            raise Invalid("needs the result types that its body yields")
        if len(yielded) > 1 and len({value for op in body for value in op.results} & {*yielded}) < len(
            yielded
        ):
            raise Invalid("needs to yield results of its own ops, each once")
        if SCHEDULE in operation.attributes:
            read_attribute(operation, SCHEDULE, "Options")


class Yield(StructuralOp, name="devir.yield"):
    """Ends a `devir.fused`."""

    traits = (ir.IsTerminatorTrait,)
    first: Tensor
    further: Sequence[Tensor]
