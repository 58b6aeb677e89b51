from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import (
    SCHEDULED,
    effects_of,
    hoist_scalars,
    host_operations,
    is_read_only,
    maker_of,
    place_of,
)
from devir.runtime.device import CPU
from devir.runtime.plan import Stream

_HOST = Stream(CPU)


class ScheduleStreams(Pass, name="schedule-streams"):
    """Orders the ops of different streams that use the same memory, with as few waits as it can.

    Each GPU has a stream for kernels, one for uploads and one for downloads, and the host counts as a stream.
    If one op writes what an op in another stream reads or writes, which includes a slot of an arena that is
    used again, an event is recorded right after the earlier and awaited right before the later. A call takes
    over all of a device's memory from its compute stream and hands it back there, which orders it with the
    caller's work and with other calls. Views at different offsets must not overlap.

        "devir_host.copy"(%pinned, %on_gpu, %n)
        "devir_host.record"() {event = 1, stream = "cuda:0/upload"}
        ...
        "devir_host.wait"() {event = 1, stream = "cuda:0"}
        "devir_host.gpu_launch"(%blocks, %result, %on_gpu, ...)
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        operations = host_operations(function)
        buffers = (op.result for op in operations if op.name.startswith("devir_host.") and _gives_buffer(op))
        if SCHEDULED in function.attributes or all(place_of(buffer).is_cpu for buffer in buffers):
            return
        hoist_scalars(function)
        scheduler = _Scheduler()
        for operation in host_operations(function):
            scheduler.visit(operation)
        scheduler.hand_back(operations[-1])
        function.attributes[SCHEDULED] = ir.UnitAttr.get()


def _gives_buffer(operation: ir.Operation) -> bool:
    return len(operation.results) == 1 and isinstance(operation.result.type, ir.MemRefType)


@dataclass(eq=False)
class _Point:
    """The end of an op, or without one the start of the call. `clock` counts each stream's ended points."""

    stream: Stream
    clock: dict[Stream, int]
    operation: ir.Operation | None
    event: int | None = None

    @property
    def count(self) -> int:
        return self.clock[self.stream]


@dataclass
class _Memory:
    home: Stream
    writer: _Point
    readers: dict[Stream, _Point] = field(default_factory=dict)  # the last of each stream, since the write


class _Scheduler:
    def __init__(self) -> None:
        self._clocks: dict[Stream, dict[Stream, int]] = defaultdict(dict)
        self._starts: dict[Stream, _Point] = {}
        self._memory: dict[Hashable, _Memory] = {}
        self._first: ir.Operation | None = None
        self._events = 0

    def visit(self, operation: ir.Operation) -> None:
        if (effects := effects_of(operation)) is None:
            return
        self._first = self._first or operation
        reads = [self._memory_of(buffer) for buffer in effects.reads if not is_read_only(buffer)]
        writes = [self._memory_of(buffer) for buffer in effects.writes]
        earlier = [memory.writer for memory in reads + writes]
        earlier += [reader for memory in writes for reader in memory.readers.values()]
        self._order(effects.stream, earlier, operation)
        clock = self._clocks[effects.stream]
        clock[effects.stream] = clock.get(effects.stream, 1) + 1  # The start of the call is 1.
        point = _Point(effects.stream, dict(clock), operation)
        for memory in reads:
            memory.readers[effects.stream] = point
        for memory in writes:
            memory.writer, memory.readers = point, {}

    def hand_back(self, terminator: ir.Operation) -> None:
        last_uses: dict[Stream, list[_Point]] = {_HOST: []}  # The host is first: what it knows, all know.
        for memory in self._memory.values():
            last_uses.setdefault(memory.home, []).extend([memory.writer, *memory.readers.values()])
        for home, points in last_uses.items():
            self._order(home, points, terminator)

    def _memory_of(self, buffer: ir.Value) -> _Memory:
        key: Hashable = buffer
        if maker_of(buffer) == "devir_host.view":
            arena, offset = buffer.owner.operands
            key = arena, offset.owner.attributes["value"] if maker_of(offset) == "arith.constant" else offset
        if key not in self._memory:
            home = Stream(place_of(buffer))
            self._memory[key] = _Memory(home, self._starts.setdefault(home, _Point(home, {home: 1}, None)))
        return self._memory[key]

    def _order(self, stream: Stream, earlier: list[_Point], position: ir.Operation) -> None:
        """Make `stream` wait for these points before `position`."""
        clock = self._clocks[stream]
        # The host's ops have ended, and so has all that it waited for, before a later op is even queued.
        _merge(clock, self._clocks[_HOST])
        foreign = [point for point in earlier if point.stream not in (stream, _HOST)]
        # A point that comes after another has the greater sum, and waiting for it covers both.
        for point in sorted(foreign, key=lambda point: -sum(point.clock.values())):
            if clock.get(point.stream, 0) < point.count:
                _event_op("wait", self._event_at(point), stream, position)
                _merge(clock, point.clock)

    def _event_at(self, point: _Point) -> int:
        if point.event is None:
            point.event, self._events = self._events, self._events + 1
            beside = point.operation or self._first
            record = _event_op("record", point.event, point.stream, beside)
            if point.operation is not None:
                record.move_after(point.operation)
        return point.event


def _merge(clock: dict[Stream, int], other: dict[Stream, int]) -> None:
    clock |= {stream: count for stream, count in other.items() if count > clock.get(stream, 0)}


def _event_op(name: str, event: int, stream: Stream, position: ir.Operation) -> ir.Operation:
    attributes = {"event": integer_attribute(event), "stream": ir.StringAttr.get(str(stream))}
    with position.location, ir.InsertionPoint(position):
        return ir.Operation.create(f"devir_host.{name}", attributes=attributes).operation
