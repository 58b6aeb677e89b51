"""Where tensors are and which ops read them. Unlike `Graph`, this accepts any op and any type."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from devir.dialect.definition.op import OPS
from devir.dialect.diagnostics import Invalid, module_path_of
from devir.dialect.mlir import func, ir
from devir.dialect.ops.creation import Generated
from devir.dialect.traversal import blocks_of, nested_operations
from devir.dialect.types import context_cache, device_of, with_device
from devir.runtime.device import CPU, Device

COPY = "devir.copy"
# They read no tensor, so any device can make their result for itself.
CREATIONS = frozenset(name for name, op in OPS.items() if op.arity == 0 or issubclass(op, Generated))
# These passes also run alone, on IR whose `tensor.dim` has not been replaced.
SIZE_QUERIES = frozenset({"devir.dim", "tensor.dim"})
CALLS = frozenset({"func.call", "func.call_indirect"})


@context_cache
def is_placeable(mlir_type: ir.Type) -> bool:
    """Whether it is a tensor type that can have a device. Other dialects have some that cannot."""
    try:
        device_of(mlir_type)
    except Invalid:
        return False
    return isinstance(mlir_type, ir.RankedTensorType)


@context_cache
def device_in(mlir_type: ir.Type) -> Device | None:
    return device_of(mlir_type) if is_placeable(mlir_type) else None


on_device = context_cache(with_device)


def defined_by(operation: ir.Operation) -> Iterator[ir.Value]:
    """Its results, and the arguments of its blocks."""
    yield from operation.results
    for block in blocks_of(operation):
        yield from block.arguments


def producer(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def runs_on(operation: ir.Operation) -> Device | None:
    """The device on which an op needs its operands; None if it is open, or takes them from anywhere."""
    if operation.name == COPY or operation.name in CALLS:
        return None
    devices = {device_in(result.type) for result in operation.results if is_placeable(result.type)}
    return devices.pop() if len(devices) == 1 else None


def describe_op(operation: ir.Operation) -> str:
    path = module_path_of(operation.location)
    return operation.name.removeprefix("devir.") + (f" in {path}" if path else "")


def describe_value(value: ir.Value) -> str:
    if operation := producer(value):
        return f"the result of {describe_op(operation)}"
    position = ir.BlockArgument(value).arg_number
    stated = value.owner.owner.attributes.get("arg_attrs")
    named = isinstance(stated, ir.ArrayAttr) and position < len(stated) and "devir.name" in stated[position]
    return f"argument {stated[position]['devir.name'] if named else position}".replace('"', "'")


@dataclass(eq=False, slots=True)
class Site:
    """A tensor, with the op that makes it. `name` is the op's, and is empty for a block's argument."""

    value: ir.Value
    name: str
    device: Device | None
    rank: int
    inputs: list[Site] = field(default_factory=list)
    users: list[Site] = field(default_factory=list)

    def is_host_scalar(self, device: Device | None) -> bool:
        """Whether, on `device`, it is the kind of tensor that PyTorch accepts beside those of any device."""
        return self.rank == 0 and device == CPU

    def place(self, device: Device) -> None:
        self.device = device
        self.value.set_type(on_device(self.value.type, device))


def sites_of(function: func.FuncOp) -> list[Site]:
    """The function's tensors, in program order."""
    sites: dict[ir.Value, Site] = {}
    for operation in nested_operations(function.operation):
        for value in defined_by(operation):
            mlir_type = value.type
            if not is_placeable(mlir_type):
                continue
            name = operation.name if isinstance(value, ir.OpResult) else ""
            site = sites[value] = Site(value, name, device_in(mlir_type), mlir_type.rank)
            if name and name not in CALLS:
                site.inputs = [found for operand in operation.operands if (found := sites.get(operand))]
                for source in site.inputs:
                    source.users.append(site)
    return list(sites.values())
