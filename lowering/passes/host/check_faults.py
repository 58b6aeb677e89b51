from __future__ import annotations

from devir.dialect.host import ops
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import host_operations, host_ops, is_argument, is_asynchronous, ops_of
from devir.lowering.passes.host.schedule_streams import insert_before, unused_events
from devir.runtime.plan import HOST, Stream


class CheckFaults(Pass, name="check-faults"):
    """Says where the host looks for the faults of GPU kernels, which later kernels do not wait for.

    It looks before the first kernel and the first copy that write to state or to an argument, so that a call
    that has failed by then changes neither, and at the end. It never looks unless a kernel that can fail has
    been launched since the last time.

    The first time, it waits only for the last such kernel, and the GPU goes on with what was queued since.

        "devir_host.launch"(...) {faults = ["index out of range"]}
        "devir_host.record"() {event = 0, stream = "cuda:0"}
        "devir_host.launch"(...)
        "devir_host.wait"() {event = 0, stream = "cpu"}
        "devir_host.check_faults"()

    If the write is in that kernel's stream, the host looks at once, so that all the rest can be one graph.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        if ops_of(function, ops.CheckFaults):
            return
        checker = _Checker(function)
        have_written: set[bool] = set()
        for operation, op in host_ops(function):
            position = operation.parent if operation.parent.name == ops.Graph.name else operation
            is_copy = isinstance(op, ops.Copy)
            if is_copy not in have_written and any(map(is_argument, op.written_buffers())):
                have_written.add(is_copy)
                checker.check_before(position, op.runs_in())
            if isinstance(op, ops.Launch) and op.faults and is_asynchronous(op):
                checker.unchecked[Stream.of(op.device)] = position
        checker.check_before(host_operations(function)[-1], HOST)


class _Checker:
    def __init__(self, function: func.FuncOp) -> None:
        self.unchecked: dict[Stream, ir.Operation] = {}  # each stream's last launch that can fail
        self._events, self._is_first = unused_events(function), True

    def check_before(self, position: ir.Operation, stream: Stream | None) -> None:
        """The op at `position` runs in `stream`."""
        if not self.unchecked:
            return
        check = insert_before(ops.CheckFaults(), position)
        if self._is_first and list(self.unchecked) == [stream]:
            check.move_after(*self.unchecked.values())
        for failing, launch in self.unchecked.items():
            event = next(self._events)
            record = insert_before(ops.Record(event, failing), check)
            if self._is_first:  # Each event among the launches ends a graph, so there is only one.
                record.move_after(launch)
            insert_before(ops.Wait(event, HOST), check)
        self.unchecked, self._is_first = {}, False
