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
    is_argument,
    is_asynchronous,
    is_read_only,
    ops_of,
)
from devir.runtime.device import CPU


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

    A copy within a GPU gets `background = false`, which puts it among the kernels, where a graph can take it
    in. So do the copies of arguments and results if one GPU does all the work. Scalars are read from the
    arguments first of all, so that they do not come between two launches.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        has_work = any(is_asynchronous(op) for _, op in host_ops(function))
        if has_work and not ops_of(function, ops.Arena) and SCHEDULED not in function.attributes:
            hoist_scalars(function)
            _stage(function)
            _leave_the_background(function)
            _start_early(function)
            _gather_uploads(function)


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


def _leave_the_background(function: func.FuncOp) -> None:
    copies = [(operation, copy) for operation, copy in ops_of(function, ops.Copy) if is_asynchronous(copy)]
    workers = {op.device for _, op in ops_of(function, ops.Compute)}
    for operation, copy in copies:
        ends = {device_holding(copy.source), device_holding(copy.target)}
        is_only_gpu = len(ends - {CPU}) == 1 and ends - {CPU} == workers
        if len(ends) == 1 or (is_only_gpu and not is_read_only(copy.source)):
            operation.attributes["background"] = ir.BoolAttr.get(False)


def _start_early(function: func.FuncOp) -> None:
    # For each buffer, the op after which the next copy of it goes.
    ready = {operation.result: operation for operation, _ in ops_of(function, ops.ToBuffer)}
    uploaded = {copy.source for _, copy in ops_of(function, ops.Copy) if is_asynchronous(copy)}
    touched: set[ir.Value] = set()
    written: set[ir.Value] = set()
    for operation, op in host_ops(function):
        if isinstance(op, ops.ReadScalar) and is_argument(op.source) and op.source not in written:
            operation.move_after(op.source.owner)
        elif isinstance(op, ops.Copy) and (op.target in uploaded or is_asynchronous(op)):
            is_fresh = isinstance(maker_of(op.target), ops.Alloc) and op.target not in touched
            is_worth_it = op.background or device_holding(op.source).is_cpu
            if is_fresh and is_worth_it and op.source in ready:
                operation.move_after(ready[op.source])
                op.target.owner.move_before(operation)
                ready[op.source] = operation
        touched.update(op.read_buffers(), op.written_buffers())
        written.update(op.written_buffers())
        ready |= dict.fromkeys(op.written_buffers(), operation)


def _gather_uploads(function: func.FuncOp) -> None:
    """Those in a compute stream that come before its first kernel move down to it, past the host's work."""
    uploads: list[tuple[ir.Operation, ops.Copy]] = []
    for operation, op in host_ops(function):
        if isinstance(op, ops.Copy) and not op.background and device_holding(op.source).is_cpu:
            uploads.append((operation, op))
        elif is_asynchronous(op) or any(copy.source in op.written_buffers() for _, copy in uploads):
            for upload, _ in uploads:
                upload.move_before(operation)
            return
