from __future__ import annotations

from devir.dialect.function.state import states_of
from devir.dialect.host import ops
from devir.dialect.host.ops import maker_of
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import hoist_scalars, host_ops, is_asynchronous
from devir.runtime.plan import SHORTEST_GRAPH


class FormGraphs(Pass, name="form-graphs"):
    """Wraps each run of three or more launches and library calls in one GPU stream in a `devir_host.graph`.

    A graph keeps its parameters from call to call. So it leaves out what is given the address of an argument
    or of a result, or a scalar that was read from memory. That costs a few launches, and no copy.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        found = host_ops(function)
        if any(isinstance(op, ops.Graph) for _, op in found) or not any(
            is_asynchronous(op) for _, op in found
        ):
            return
        hoist_scalars(function)
        runs: list[list[ir.Operation]] = []
        stream = None
        for operation, op in found:
            if len(operation.results) and not isinstance(op, ops.ReadScalar):
                continue  # It only gives an address.
            is_fixed = isinstance(op, ops.Compute) and not any(
                _varies(function, each) for each in op.operands()
            )
            previous, stream = stream, op.runs_in() if is_fixed and is_asynchronous(op) else None
            if stream is not None and stream == previous:
                runs[-1].append(operation)
            elif stream is not None:
                runs.append([operation])
        for run in runs:
            if len(run) >= SHORTEST_GRAPH:
                _wrap(run)


def _varies(function: func.FuncOp, value: ir.Value) -> bool:
    """Whether it may differ between two calls with the same sizes and scalar arguments."""
    maker = maker_of(value)
    if isinstance(maker, ops.ToBuffer):
        return maker.tensor.arg_number not in states_of(function)
    return isinstance(maker, ops.Alloc | ops.ReadScalar)


def _wrap(run: list[ir.Operation]) -> None:
    """The graph stands where its last op did, after all the addresses that its ops are given."""
    with run[0].location, ir.InsertionPoint(run[-1]):
        body = ops.Graph().create().regions[0].blocks.append()
    for operation in run:
        body.append(operation)
