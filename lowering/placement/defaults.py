"""Gives the default device to the open types that placement may not choose."""

from __future__ import annotations

from collections.abc import Callable

from devir.dialect.definition.op import OPS
from devir.dialect.function.signature import sync_type
from devir.dialect.function.state import states_of, writes_of
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.lowering.placement import flow
from devir.lowering.placement.copies.attributes import make_copy
from devir.runtime.device import Device

Retype = Callable[[ir.Type], ir.Type]


def resolve_ordinals(module: Module, ordinal: int) -> None:
    def resolved(mlir_type: ir.Type) -> ir.Type:
        device = flow.device_in(mlir_type)
        bare = device is not None and device.index is None
        return flow.on_device(mlir_type, device.resolved(ordinal)) if device and bare else mlir_type

    for operation in nested_operations(module.mlir.operation):
        _retype_signature(operation, resolved)
        for value in flow.defined_by(operation):
            _retype(value, resolved)


def close_boundaries(module: Module, device: Device) -> None:
    """Put open function arguments and results on `device`.

    So too the open tensors that an op of another dialect touches, since it may need their types to agree.
    State stays open, as does what is written to an argument: neither crosses the boundary.
    """

    def closed(mlir_type: ir.Type) -> ir.Type:
        is_open = flow.is_placeable(mlir_type) and flow.device_in(mlir_type) is None
        return flow.on_device(mlir_type, device) if is_open else mlir_type

    returns = []
    for operation in nested_operations(module.mlir.operation):
        name = operation.name
        if name == "func.return":
            returns.append(operation)
        elif name not in OPS and name not in flow.SIZE_QUERIES:
            _retype_signature(operation, closed)
            states = states_of(operation.opview) if name == "func.func" else {}
            for position, value in enumerate((*operation.operands, *flow.defined_by(operation))):
                if position not in states:
                    _retype(value, closed)
    for operation in returns:
        # A copy leaves the op that computes the result open.
        copies: dict[ir.Value, ir.Value] = {}
        writes = writes_of(operation.parent.opview)
        for position, value in enumerate(list(operation.operands)):
            if closed(value.type) != value.type and position not in writes:
                if value not in copies:
                    reason = f"result {position} is returned on the default device, {device}"
                    copies[value] = make_copy(value, device, reason, operation)
                operation.operands[position] = copies[value]
    sync_open_boundaries(module)


def sync_open_boundaries(module: Module) -> None:
    """Bring functions' types up to date with what `close_boundaries` leaves open."""
    for function in module.functions():
        if states_of(function) or writes_of(function):
            sync_type(function)


def _retype(value: ir.Value, retype: Retype) -> None:
    old = value.type
    if (new := retype(old)) == old:
        return
    value.set_type(new)
    operation = flow.producer(value)
    if operation and operation.name == "arith.constant":
        # Its data carries the type as well, and the bindings cannot change an attribute's type.
        data = str(operation.attributes["value"]).removesuffix(str(old))
        operation.attributes["value"] = ir.Attribute.parse(f"{data}{new}")


def _retype_signature(operation: ir.Operation, retype: Retype) -> None:
    if operation.name == "func.func":
        old = operation.attributes["function_type"].value
        new = ir.FunctionType.get(list(map(retype, old.inputs)), list(map(retype, old.results)))
        operation.attributes["function_type"] = ir.TypeAttr.get(new)
