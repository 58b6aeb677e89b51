"""What the ops of a host function read and write, and in which stream."""

from __future__ import annotations

from typing import NamedTuple

from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import func, ir
from devir.dialect.types import device_of
from devir.lowering.host.builder import is_lowered
from devir.runtime.device import Device
from devir.runtime.plan import Stream

# The unit attribute of a host function whose ops are ordered by events, so that they may not move.
SCHEDULED = "devir.scheduled"

_WITHOUT_EFFECT = ("devir_host.view", "devir_host.export")
_READ_ONLY = ("devir_host.weight", "devir_host.constant")


class Effects(NamedTuple):
    stream: Stream
    reads: list[ir.Value]
    writes: list[ir.Value]


def effects_of(operation: ir.Operation) -> Effects | None:
    """A copy writes its second buffer, an op with a result writes none, and any other writes its first."""
    buffers = [value for value in operation.operands if isinstance(value.type, ir.MemRefType)]
    if not buffers or operation.name in _WITHOUT_EFFECT:
        return None
    if operation.name == "devir_host.copy":
        return Effects(Stream.of_copy(*map(place_of, buffers)), buffers[:1], buffers[1:])
    written = 0 if len(operation.results) else 1
    return Effects(Stream(place_of(buffers[0])), buffers[written:], buffers[:written])


def is_background_copy(operation: ir.Operation) -> bool:
    return operation.name == "devir_host.copy" and not all(
        place_of(operation.operands[position]).is_cpu for position in (0, 1)
    )


def place_of(buffer: ir.Value) -> Device:
    device = device_of(buffer.type)
    if device is None or device.index is None:
        raise CompileError.at(
            buffer.location, "a buffer has no definite device; give it one, such as 'cuda:0'"
        )
    return device


def maker_of(buffer: ir.Value) -> str:
    """The name of the op that gives a buffer."""
    return "" if isinstance(buffer, ir.BlockArgument) else buffer.owner.operation.name


def is_read_only(buffer: ir.Value) -> bool:
    return maker_of(buffer) in _READ_ONLY


def host_operations(function: func.FuncOp) -> list[ir.Operation]:
    if not is_lowered(function):
        raise CompileError.at(function.location, "there are no buffers yet; run --lower-to-host first")
    return [operation.operation for operation in function.entry_block]


def hoist_scalars(function: func.FuncOp) -> None:
    """No arithmetic depends on a tensor's data, so every size can be known from the start."""
    scalars = ("arith.", "devir.dim", "devir.check")
    first_other = None
    for operation in host_operations(function):
        if not operation.name.startswith(scalars):
            first_other = first_other or operation
        elif first_other is not None:
            operation.move_before(first_other)
