from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import dataclass, field

from devir.dialect.graph import Graph
from devir.dialect.host import ops
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.framework.passes import Pass
from devir.lowering.host.builder import HostBuilder
from devir.lowering.host.effects import SCHEDULED, hoist_scalars, host_ops, is_asynchronous
from devir.lowering.host.provenance import describe_view
from devir.runtime.device import Device
from devir.runtime.plan import ALIGNMENT

# For how many host ops a copy's source is kept beyond the copy, at most.
_COPY_SHADOW = 16


class PlanMemory(Pass, name="plan-memory"):
    """Puts every buffer that is not a result into one arena per device.

    An arena is a row of slots. Buffers whose lifetimes do not overlap share a slot, which is as large as the
    largest of them, so one plan is valid for all values of the symbolic sizes.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        if SCHEDULED in function.attributes:
            return
        hoist_scalars(function)
        host = HostBuilder(Graph(function), module)
        for device, arena in _assign_slots(host.graph).items():
            _write_arena(host, device, arena.slots)
        host.finish()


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


def _ends_of_lifetimes(listed: list[ops.HostOp]) -> dict[int, list[ir.Value]]:
    """The values that are free after each position.

    A GPU's copy runs in the background, and whoever took over its source at once would have to wait for it.
    So the source lives on towards the target's next use, where that wait is due anyway.
    """
    last_use = {value: position for position, op in enumerate(listed) for value in op.operands()}
    next_use: dict[ir.Value, int] = {}
    for position, op in reversed(list(enumerate(listed))):
        if isinstance(op, ops.Copy) and is_asynchronous(op):
            held = min(next_use.get(op.target, position), position + _COPY_SHADOW)
            last_use[op.source] = max(last_use[op.source], held)
        next_use |= dict.fromkeys(op.operands(), position)
    ending = defaultdict(list)
    for value, position in last_use.items():
        ending[position].append(value)
    return ending


def _assign_slots(graph: Graph) -> dict[Device, _Arena]:
    found = host_ops(graph.function)
    ending = _ends_of_lifetimes([op for _, op in found])
    returned = {op.buffer for _, op in found if isinstance(op, ops.ToTensor)}
    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    live: dict[ir.Value, tuple[_Arena, _Slot]] = {}
    for position, (operation, op) in enumerate(found):
        if isinstance(op, ops.Alloc) and operation.result not in returned:
            nbytes, device = graph.size_of(op.nbytes), ops.device_holding(operation.result)
            live[operation.result] = arenas[device], arenas[device].take(operation.result, nbytes)
        for value in ending.get(position, ()):
            if value in live:
                arena, slot = live.pop(value)
                arena.release(slot)
    return arenas


def _write_arena(host: HostBuilder, device: Device, slots: list[_Slot]) -> None:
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
    arena = host.buffer(ops.Arena(end), device)
    for slot, offset in zip(slots, offsets, strict=True):
        for buffer in slot.buffers:
            host.position, host.location = buffer.owner.operation, buffer.owner.location
            view = host.buffer(ops.View(arena, offset), device)
            describe_view(view, host.graph.size_of(ops.Alloc.of(buffer.owner).nbytes))
            buffer.replace_all_uses_with(view)
            buffer.owner.erase()
