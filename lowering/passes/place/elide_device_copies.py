from __future__ import annotations

from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.lowering.framework.passes import Pass
from devir.lowering.placement import flow
from devir.lowering.placement.copies.attributes import BY_VALUE
from devir.lowering.placement.copies.forwarding import Forwarding
from devir.lowering.placement.copies.narrowing import Narrowing
from devir.runtime.device import CPU


class ElideDeviceCopies(Pass, name="elide-device-copies"):
    """Removes the copies that need not happen, and makes the others as small as views and casts allow.

    A copy goes if it stays on its device, repeats another, ends a round trip or is unused. A fill, range,
    constant or weight is made on the device that wants it. Slices and narrowing casts move before a copy,
    and broadcasts and widening casts after it. The copy of a rank-0 CPU tensor that only kernels read is
    marked `devir.by_value`.

        %0 = "devir.copy"(%x) : (!gpu) -> !host
        %1 = "devir.copy"(%0) : (!host) -> !gpu
        return %1 : !gpu

    becomes

        return %x : !gpu
    """

    stable = True

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        Forwarding().apply(function)
        while Narrowing().apply(function):
            Forwarding().apply(function)
        for operation in nested_operations(function.operation):
            if operation.name != flow.COPY:
                continue
            if _goes_by_value(operation):
                operation.attributes[BY_VALUE] = ir.UnitAttr.get()
            elif BY_VALUE in operation.attributes:
                del operation.attributes[BY_VALUE]


def _goes_by_value(copy: ir.Operation) -> bool:
    source, target = flow.device_in(copy.operands[0].type), flow.device_in(copy.result.type)
    if copy.result.type.rank or source != CPU or target in (CPU, None):
        return False
    return all(flow.runs_on(use.owner.operation) == target for use in copy.result.uses)
