from __future__ import annotations

from dataclasses import replace

from devir.dialect.host import ops
from devir.dialect.host.ops import device_holding, host_op, maker_of
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import (
    SCHEDULED,
    hoist_scalars,
    host_operations,
    host_ops,
    is_asynchronous,
    ops_of,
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
        has_work = any(is_asynchronous(copy) for _, copy in ops_of(function, ops.Copy))
        if has_work and not ops_of(function, ops.Arena) and SCHEDULED not in function.attributes:
            hoist_scalars(function)
            _stage(function)
            _start_early(function)


def _stage(function: func.FuncOp) -> None:
    callers = {op.buffer for _, op in ops_of(function, ops.ToTensor)}
    callers |= {operation.result for operation, _ in ops_of(function, ops.ToBuffer)}
    on_host = {buffer for buffer in callers if device_holding(buffer).is_cpu}
    # For each result that is still in its pinned buffer, the copy that takes it out.
    waiting: dict[ir.Value, tuple[ops.Copy, ir.Location]] = {}
    for operation in host_operations(function):
        with operation.location, ir.InsertionPoint(operation):
            for copy, location in filter(None, [waiting.pop(value, None) for value in operation.operands]):
                with location:
                    copy.create()
            op = host_op(operation)
            if not isinstance(op, ops.Copy) or not is_asynchronous(op):
                continue
            if op.source in on_host:
                pinned = ops.Alloc(op.nbytes).create(op.source.type).result
                replace(op, target=pinned).create()
                replace(op, source=pinned).set_operands(operation)
            elif op.target in on_host:
                pinned = ops.Alloc(op.nbytes).create(op.target.type).result
                replace(op, target=pinned).set_operands(operation)
                waiting[op.target] = replace(op, source=pinned), operation.location


def _start_early(function: func.FuncOp) -> None:
    # For each buffer, the op after which the next copy of it goes.
    ready = {operation.result: operation for operation, _ in ops_of(function, ops.ToBuffer)}
    uploaded = {copy.source for _, copy in ops_of(function, ops.Copy) if is_asynchronous(copy)}
    touched: set[ir.Value] = set()
    for operation, op in host_ops(function):
        if isinstance(op, ops.Copy) and (op.target in uploaded or is_asynchronous(op)):
            is_fresh = isinstance(maker_of(op.target), ops.Alloc) and op.target not in touched
            if is_fresh and op.source in ready:
                operation.move_after(ready[op.source])
                op.target.owner.move_before(operation)
                ready[op.source] = operation
        touched.update(op.read_buffers(), op.written_buffers())
        ready |= dict.fromkeys(op.written_buffers(), operation)
