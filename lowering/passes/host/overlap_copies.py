from __future__ import annotations

from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import (
    SCHEDULED,
    effects_of,
    hoist_scalars,
    host_operations,
    is_background_copy,
    maker_of,
    place_of,
)


class OverlapCopies(Pass, name="overlap-copies"):
    """Lets the copies of GPUs run beside other work.

    Only pinned memory can be copied in the background, and the caller's is not. So an argument or a result on
    the CPU passes through a buffer of the CPU's arena, which is pinned. Then each copy moves up to where its
    source is ready, and a result leaves its pinned buffer only when it is needed. A copy of a weight stays
    where it is, since that decides how many weights a GPU holds at once.

        "devir_host.copy"(%argument, %on_gpu, %n)

    becomes, as early as it can,

        %pinned = "devir_host.alloc"(%n)
        "devir_host.copy"(%argument, %pinned, %n)
        "devir_host.copy"(%pinned, %on_gpu, %n)
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        operations = host_operations(function)
        is_planned = any(operation.name == "devir_host.arena" for operation in operations)
        if is_planned or SCHEDULED in function.attributes or not any(map(is_background_copy, operations)):
            return
        hoist_scalars(function)
        _stage(host_operations(function))
        _start_early(host_operations(function))


def _copy_before(position: ir.Operation, source: ir.Value, target: ir.Value, like: ir.Operation) -> None:
    operands = [source, target, like.operands[2]]
    ir.Operation.create("devir_host.copy", [], operands, loc=like.location, ip=ir.InsertionPoint(position))


def _stage(operations: list[ir.Operation]) -> None:
    callers = {op.operands[0] for op in operations if op.name == "devir_host.export"}
    callers |= {op.result for op in operations if op.name == "devir_host.import"}
    # The results that are still in their pinned buffers, and the download of each.
    waiting: dict[ir.Value, ir.Operation] = {}
    for operation in operations:
        for value in operation.operands:
            if (download := waiting.pop(value, None)) is not None:
                _copy_before(operation, download.operands[1], value, download)
        if not is_background_copy(operation):
            continue
        for position in (0, 1):
            buffer = operation.operands[position]
            if buffer not in callers or not place_of(buffer).is_cpu:
                continue
            with operation.location, ir.InsertionPoint(operation):
                pinned = ir.Operation.create(
                    "devir_host.alloc", [buffer.type], [operation.operands[2]]
                ).result
            operation.operands[position] = pinned
            if position == 0:
                _copy_before(operation, buffer, pinned, operation)
            else:
                waiting[buffer] = operation


def _start_early(operations: list[ir.Operation]) -> None:
    # For each buffer, the op after which the next copy of it goes.
    ready: dict[ir.Value, ir.Operation] = {
        op.result: op for op in operations if op.name == "devir_host.import"
    }
    uploaded = {op.operands[0] for op in operations if is_background_copy(op)}
    touched: set[ir.Value] = set()
    for operation in operations:
        if (effects := effects_of(operation)) is None:
            continue
        if operation.name == "devir_host.copy":
            (source,), (target,) = effects.reads, effects.writes
            is_fresh = maker_of(target) == "devir_host.alloc" and target not in touched
            if (target in uploaded or is_background_copy(operation)) and is_fresh and source in ready:
                operation.move_after(ready[source])
                target.owner.move_before(operation)
                ready[source] = operation
        touched.update(effects.reads, effects.writes)
        ready |= dict.fromkeys(effects.writes, operation)
