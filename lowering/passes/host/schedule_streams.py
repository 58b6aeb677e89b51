from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from devir.dialect.host import ops
from devir.dialect.host.ops import HostOp, device_holding, maker_of
from devir.dialect.mlir import arith, func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.host.effects import (
    SCHEDULED,
    hoist_scalars,
    host_operations,
    host_ops,
    is_read_only,
    ops_of,
)
from devir.runtime.plan import HOST, Stream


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
        "devir_host.launch"(%result, %on_gpu, ...)
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        found = host_ops(function)
        buffers = (buffer for _, op in found for buffer in (*op.read_buffers(), *op.written_buffers()))
        if SCHEDULED in function.attributes or not any(
            device_holding(each).type.has_streams for each in buffers
        ):
            return
        hoist_scalars(function)
        scheduler = _Scheduler(unused_events(function))
        for operation, op in found:
            if (stream := op.runs_in()) is not None:
                scheduler.visit(operation, op, stream)
        scheduler.hand_back(host_operations(function)[-1])
        function.attributes[SCHEDULED] = ir.UnitAttr.get()


def unused_events(function: func.FuncOp) -> Iterator[int]:
    return itertools.count(1 + max((op.event for _, op in ops_of(function, ops.Record)), default=-1))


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
    def __init__(self, events: Iterator[int]) -> None:
        self._clocks: dict[Stream, dict[Stream, int]] = defaultdict(dict)
        self._starts: dict[Stream, _Point] = {}
        self._memory: dict[Hashable, _Memory] = {}
        self._first: ir.Operation | None = None
        self._events = events

    def visit(self, operation: ir.Operation, op: HostOp, stream: Stream) -> None:
        self._first = self._first or operation
        reads = [self._memory_of(buffer) for buffer in op.read_buffers() if not is_read_only(buffer)]
        writes = [self._memory_of(buffer) for buffer in op.written_buffers()]
        earlier = [memory.writer for memory in reads + writes]
        earlier += [reader for memory in writes for reader in memory.readers.values()]
        self._order(stream, earlier, operation)
        clock = self._clocks[stream]
        clock[stream] = clock.get(stream, 1) + 1  # The start of the call is 1.
        point = _Point(stream, dict(clock), operation)
        for memory in reads:
            memory.readers[stream] = point
        for memory in writes:
            memory.writer, memory.readers = point, {}

    def hand_back(self, terminator: ir.Operation) -> None:
        last_uses: dict[Stream, list[_Point]] = {HOST: []}  # The host is first: what it knows, all know.
        for memory in self._memory.values():
            last_uses.setdefault(memory.home, []).extend([memory.writer, *memory.readers.values()])
        for home, points in last_uses.items():
            self._order(home, points, terminator)

    def _memory_of(self, buffer: ir.Value) -> _Memory:
        key: Hashable = buffer
        if isinstance(view := maker_of(buffer), ops.View):
            is_constant = isinstance(view.offset.owner, arith.ConstantOp)
            key = view.arena, view.offset.owner.attributes["value"] if is_constant else view.offset
        if key not in self._memory:
            home = Stream.of(device_holding(buffer))
            self._memory[key] = _Memory(home, self._starts.setdefault(home, _Point(home, {home: 1}, None)))
        return self._memory[key]

    def _order(self, stream: Stream, earlier: list[_Point], position: ir.Operation) -> None:
        """Make `stream` wait for these points before `position`."""
        clock = self._clocks[stream]
        # The host's ops have ended, and so has all that it waited for, before a later op is even queued.
        _merge(clock, self._clocks[HOST])
        foreign = [point for point in earlier if point.stream not in (stream, HOST)]
        # A point that comes after another has the greater sum, and waiting for it covers both.
        for point in sorted(foreign, key=lambda point: -sum(point.clock.values())):
            if clock.get(point.stream, 0) < point.count:
                insert_before(ops.Wait(self._event_at(point), stream), position)
                _merge(clock, point.clock)

    def _event_at(self, point: _Point) -> int:
        if point.event is None:
            point.event = next(self._events)
            beside = point.operation or self._first
            record = insert_before(ops.Record(point.event, point.stream), beside)
            if point.operation is not None:
                record.move_after(point.operation)
        return point.event


def _merge(clock: dict[Stream, int], other: dict[Stream, int]) -> None:
    clock |= {stream: count for stream, count in other.items() if count > clock.get(stream, 0)}


def insert_before(op: HostOp, position: ir.Operation) -> ir.Operation:
    with position.location, ir.InsertionPoint(position):
        return op.create()
