from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import dataclass, field

from devir.dialect import sizes
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.sizes import Size
from devir.dialect.types import device_of
from devir.lowering.base import Pass
from devir.lowering.host import HostWriter, is_lowered
from devir.runtime.device import Device
from devir.runtime.plan import ALIGNMENT


class PlanMemory(Pass, name="plan-memory"):
    """Puts every buffer that is not a result into one arena per device.

    An arena is a row of slots. Buffers whose lifetimes do not overlap share a slot, which is as large as the
    largest of them, so one plan is valid for all values of the symbolic sizes.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        if not is_lowered(function):
            raise CompileError.at(function.location, "there are no buffers yet; run --lower-to-host first")
        _hoist_scalars(function.entry_block)
        host = HostWriter(Graph(function), module)
        for device, arena in _assign_slots(host.graph).items():
            _write_arena(host, device, arena.slots)
        host.finish()


def _hoist_scalars(block: ir.Block) -> None:
    """No scalar depends on a tensor's data, and an arena needs every size from the start."""
    scalars = ("arith.", "devir.dim", "devir.check")
    first_other = None
    for operation in list(block):
        if not operation.operation.name.startswith(scalars):
            first_other = first_other or operation
        elif first_other is not None:
            operation.move_before(first_other)


@dataclass(eq=False)
class _Slot:
    sizes: dict[Size, None] = field(default_factory=dict)
    example: int = 0
    buffers: list[ir.Value] = field(default_factory=list)


@dataclass
class _Arena:
    slots: list[_Slot] = field(default_factory=list)
    free: list[_Slot] = field(default_factory=list)  # from small to large

    def take(self, buffer: ir.Value, nbytes: Size) -> _Slot:
        """The smallest free slot that fits, else the largest, which then grows."""
        example = sizes.example(nbytes)
        if self.free:
            fitting = bisect.bisect_left(self.free, example, key=lambda slot: slot.example)
            slot = self.free.pop(min(fitting, len(self.free) - 1))
        else:
            slot = _Slot()
            self.slots.append(slot)
        slot.sizes[nbytes], slot.example = None, max(slot.example, example)
        slot.buffers.append(buffer)
        return slot

    def release(self, slot: _Slot) -> None:
        bisect.insort_left(self.free, slot, key=lambda slot: slot.example)


def _assign_slots(graph: Graph) -> dict[Device, _Arena]:
    operations = [operation.operation for operation in graph.block]
    last_use = {value: operation for operation in operations for value in operation.operands}
    exported = {operation.operands[0] for operation in operations if operation.name == "devir_host.export"}
    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    live: dict[ir.Value, tuple[_Arena, _Slot]] = {}
    for operation in operations:
        if operation.name == "devir_host.alloc" and operation.result not in exported:
            nbytes, device = graph.size_of(operation.operands[0]), device_of(operation.result.type)
            assert device is not None
            live[operation.result] = arenas[device], arenas[device].take(operation.result, nbytes)
        for value in operation.operands:
            if value in live and last_use[value] == operation:
                arena, slot = live.pop(value)
                arena.release(slot)
    return arenas


def _write_arena(host: HostWriter, device: Device, slots: list[_Slot]) -> None:
    host.position = slots[0].buffers[0].owner.operation
    index = [ir.IndexType.get()]
    offsets, end = [], host.index(0)
    for slot in slots:
        largest: Size = 0
        for size in slot.sizes:
            largest = sizes.maximum(largest, size)
        offsets.append(end)
        padded = host.index(sizes.ceildiv(largest, ALIGNMENT) * ALIGNMENT)
        known = host.graph.size_of(end) + host.graph.size_of(padded)
        end = (
            host.index(known)
            if isinstance(known, int)
            else host.create("arith.addi", index, [end, padded]).result
        )
    arena = host.buffer("arena", device, end)
    for slot, offset in zip(slots, offsets, strict=True):
        for buffer in slot.buffers:
            host.position, host.location = buffer.owner.operation, buffer.owner.location
            buffer.replace_all_uses_with(host.buffer("view", device, arena, offset))
            buffer.owner.erase()
