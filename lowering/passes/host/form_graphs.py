from __future__ import annotations

import itertools

from devir.dialect.host import ops
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import hoist_scalars, host_ops, is_asynchronous
from devir.runtime.plan import HOST, SHORTEST_GRAPH, Stream

_Run = list[tuple[ir.Operation, ops.HostOp]]


class FormGraphs(Pass, name="form-graphs"):
    """Wraps each run of launches, library calls and copies in a GPU's compute stream in a `devir_host.graph`.

    A run may hold events that only the host waits for. It is cut after the last of them, so that the host
    does not wait for the work that follows, and the others move down to that place.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        found = host_ops(function)
        if any(isinstance(op, ops.Graph) for _, op in found) or not any(
            is_asynchronous(op) for _, op in found
        ):
            return
        hoist_scalars(function)
        for_gpus = {op.event for _, op in found if isinstance(op, ops.Wait) and op.stream != HOST}

        def graph_stream(op: ops.HostOp) -> Stream | None:
            stream = op.stream if isinstance(op, ops.Record) and op.event not in for_gpus else op.runs_in()
            return stream if stream is not None and stream != HOST and stream.role == "compute" else None

        # An op with a result only gives an address, unless it reads a scalar.
        steps = [(each, op) for each, op in found if not len(each.results) or isinstance(op, ops.ReadScalar)]
        for stream, group in itertools.groupby(steps, lambda step: graph_stream(step[1])):
            if stream is not None:
                run = list(group)
                cut = max((at + 1 for at, (_, op) in enumerate(run) if isinstance(op, ops.Record)), default=0)
                _wrap(run[:cut])
                _wrap(run[cut:])


def _wrap(run: _Run) -> None:
    """The graph stands where its last op did, after all the addresses that its ops are given."""
    work = [operation for operation, op in run if not isinstance(op, ops.Record)]
    if len(work) < SHORTEST_GRAPH or not any(isinstance(op, ops.Compute) for _, op in run):
        return
    with work[0].location, ir.InsertionPoint(work[-1]):
        graph = ops.Graph().create()
    body = graph.regions[0].blocks.append()
    for operation in work:
        body.append(operation)
    for operation, op in reversed(run):
        if isinstance(op, ops.Record):
            operation.move_after(graph)
