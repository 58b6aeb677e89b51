"""Making copies, and what their attributes say."""

from __future__ import annotations

from devir.dialect.mlir import ir
from devir.lowering.placement.flow import COPY, on_device
from devir.runtime.device import Device

# Why the compiler made a copy, in plain words. A copy without it is one that the program asks for.
REASON = "devir.reason"
# On the copy of a rank-0 CPU tensor that only kernels read: they may take it as a launch argument.
BY_VALUE = "devir.by_value"


def make_copy(value: ir.Value, device: Device, reason: str | None, before: ir.Operation) -> ir.Value:
    attributes = {} if reason is None else {REASON: ir.StringAttr.get(reason)}
    with before.location, ir.InsertionPoint(before):
        return ir.Operation.create(COPY, [on_device(value.type, device)], [value], attributes).result


def reason_of(copy: ir.Operation) -> str | None:
    reason = copy.attributes.get(REASON)
    return reason.value_bytes.decode(errors="replace") if isinstance(reason, ir.StringAttr) else None
