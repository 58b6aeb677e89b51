from __future__ import annotations

from devir.dialect.host import ops
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import host_operations, host_ops, is_argument, is_asynchronous, ops_of


class CheckFaults(Pass, name="check-faults"):
    """Says where the host looks for the faults of GPU kernels, which later kernels do not wait for.

    It looks before the first kernel and the first copy that write to state or to an argument, so that a call
    that has failed by then changes neither, and at the end. It never looks unless a kernel that can fail has
    been launched since the last time.

        "devir_host.launch"(...) {faults = ["index out of range"]}
        "devir_host.check_faults"()
        "devir_host.launch"(%state, ...)
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        if ops_of(function, ops.CheckFaults):
            return
        is_pending = False
        have_written: set[bool] = set()
        for operation, op in host_ops(function):
            is_copy = isinstance(op, ops.Copy)
            if is_copy not in have_written and any(map(is_argument, op.written_buffers())):
                have_written.add(is_copy)
                if is_pending:
                    _check_before(operation)
                is_pending = False
            is_pending |= isinstance(op, ops.Launch) and bool(op.faults) and is_asynchronous(op)
        if is_pending:
            _check_before(host_operations(function)[-1])


def _check_before(operation: ir.Operation) -> None:
    position = operation.parent if operation.parent.name == ops.Graph.name else operation
    with operation.location, ir.InsertionPoint(position):
        ops.CheckFaults().create()
