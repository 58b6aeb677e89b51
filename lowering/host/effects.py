"""Ways to look at the ops of a host function, which the passes after `--lower-to-host` share."""

from __future__ import annotations

from typing import TypeVar, cast

from devir.dialect.definition.structural import STRUCTURAL_OPS
from devir.dialect.diagnostics import CompileError
from devir.dialect.host import ops
from devir.dialect.host.ops import HostOp, host_op, maker_of
from devir.dialect.mlir import func, ir
from devir.dialect.ops.structure import Check, Dim
from devir.lowering.host.builder import is_lowered

# The unit attribute of a host function whose ops are ordered by events, so that they may not move.
SCHEDULED = "devir.scheduled"

_Op = TypeVar("_Op", bound=HostOp)


def host_operations(function: func.FuncOp) -> list[ir.Operation]:
    """In the order in which they run. Those of a graph follow it."""
    if not is_lowered(function):
        raise CompileError.at(function.location, "there are no buffers yet; run --lower-to-host first")
    found = []
    for operation in function.entry_block:
        found.append(operation.operation)
        if found[-1].name == ops.Graph.name:
            found += [inner.operation for inner in operation.regions[0].blocks[0]]
    return found


def host_ops(function: func.FuncOp) -> list[tuple[ir.Operation, HostOp]]:
    """Each operation of the host dialect, with its fields."""
    return [(operation, op) for operation in host_operations(function) if (op := host_op(operation))]


def ops_of(function: func.FuncOp, kind: type[_Op]) -> list[tuple[ir.Operation, _Op]]:
    """Those of one class."""
    found = (
        each for each in host_operations(function) if issubclass(STRUCTURAL_OPS.get(each.name, object), kind)
    )
    return [(operation, cast(_Op, host_op(operation))) for operation in found]


def is_asynchronous(op: HostOp) -> bool:
    """Whether the host only queues it."""
    stream = op.runs_in()
    return stream is not None and not stream.device.is_cpu


def is_argument(buffer: ir.Value) -> bool:
    """Whether it is the memory of an argument or of state, which outlasts the call."""
    return isinstance(maker_of(buffer), ops.ToBuffer)


def is_read_only(buffer: ir.Value) -> bool:
    return isinstance(maker_of(buffer), ops.ReadOnly)


def hoist_scalars(function: func.FuncOp) -> None:
    """No arithmetic depends on a tensor's data, so every size can be known from the start."""
    first_other = None
    for operation in host_operations(function):
        if not operation.name.startswith(("arith.", Dim.name, Check.name)):
            first_other = first_other or operation
        elif first_other is not None:
            operation.move_before(first_other)
