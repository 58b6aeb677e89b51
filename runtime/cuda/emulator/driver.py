"""The driver of emulated GPUs. It refuses whatever CUDA refuses, or leaves undefined."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from devir.runtime.cuda.driver.interface import (
    DEFAULT_STREAM,
    Direction,
    Driver,
    Extents,
    Geometry,
    Handle,
    Properties,
)
from devir.runtime.cuda.emulator.memory import PINNED, Memory, violation
from devir.runtime.cuda.emulator.state import MAX_THREADS
from devir.runtime.cuda.emulator.streams import Capture, Captured, Entry, Mark, Stream, Task, Timeline
from devir.runtime.cuda.libraries.routine import CudaRoutine
from devir.runtime.memory.allocator import CpuAllocator
from devir.runtime.memory.layout import StridedView
from devir.runtime.plan import GPU_ALIGNMENT, CudaCode

if TYPE_CHECKING:
    from devir.runtime.cuda.emulator.kernels import Kernels

MAX_BLOCKS = 2**31 - 1
MAX_PARAMETER_BYTES = 4096


@dataclass
class _Event:
    ordinal: int
    is_timed: bool
    mark: Mark | Captured | None = None
    time: float | None = None


class _Kernel(NamedTuple):
    ordinal: int
    name: str
    runner: Kernels


class _Graph(NamedTuple):
    ordinal: int
    nodes: list[list[Entry]]


class _ThreadState(threading.local):
    ordinal: int | None = (
        None  # Unlike CUDA, it starts with none, so that nothing lands on cuda:0 by default.
    )
    is_capturing = False


def _locked(method: Any) -> Any:
    @functools.wraps(method)
    def call(self: EmulatedDriver, *args: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *args, **options)

    return call


def _kernel_runner(code: CudaCode) -> Kernels:
    from devir.runtime.cuda.emulator.kernels import Kernels  # It needs LLVM, which tensors alone do not.

    return Kernels(code)


class EmulatedDriver(Driver):
    is_emulated = True

    def __init__(self, count: int, capacity: int) -> None:
        self.count, self._capacity = count, capacity
        self.memory, self._timeline = Memory(count, capacity), Timeline()
        self.started: set[int] = set()  # the devices on which CUDA would have made a context
        self.replays = 0
        self._lock, self._thread = threading.RLock(), _ThreadState()
        self._default_streams = [Stream(ordinal) for ordinal in range(count)]
        self._streams: dict[int, Stream] = {}
        self._capture_numbers = itertools.count(1)
        self._stream_numbers = itertools.count(3)  # CUDA keeps 1 and 2 for its default streams.

    def properties(self, ordinal: int) -> Properties:
        return Properties("emulated GPU", self._capacity, None)

    @_locked
    def free_memory(self, ordinal: int) -> int:
        with self.on(ordinal):
            return self._capacity - self.memory.used(ordinal)

    def select(self, ordinal: int) -> None:
        if not 0 <= ordinal < self.count:
            raise violation(f"there is no cuda:{ordinal}")
        self.started.add(ordinal)
        self._thread.ordinal = ordinal

    def selection(self) -> int | None:
        return self._thread.ordinal

    def restore(self, selection: int | None) -> None:
        self._thread.ordinal = selection

    def _current(self, what: str = "", ordinal: int | None = None) -> int:
        """The current device, which must be `ordinal` if that is given."""
        current = self._thread.ordinal
        if current is None:
            raise violation("no device was selected")
        if ordinal not in (None, current):
            raise violation(f"{what} belongs to cuda:{ordinal}, but was used on cuda:{current}")
        return current

    def _stream(self, handle: int) -> Stream:
        stream = (
            self._default_streams[self._current()] if handle == DEFAULT_STREAM else self._streams.get(handle)
        )
        if stream is None:
            raise violation(f"stream {handle} does not exist")
        self._current("a stream", stream.ordinal)
        if self._thread.is_capturing and stream.capture is None:
            raise violation("work went to another stream during a capture, so the graph would lack it")
        return stream

    def _refuse_in_capture(self, what: str) -> None:
        if self._thread.is_capturing:
            raise violation(f"{what} is not allowed while a graph is being captured")

    @_locked
    def allocate(self, nbytes: int, pinned: bool) -> Handle:
        self._refuse_in_capture("allocating")
        return Handle(self.memory.allocate(nbytes, PINNED if pinned else self._current()), self.memory.free)

    @_locked
    def new_stream(self) -> Handle:
        number = next(self._stream_numbers)
        self._streams[number] = Stream(self._current())
        return Handle(number, self._streams.pop)

    def new_event(self, timed: bool = False) -> _Event:
        return _Event(self._current(), timed)

    def new_fence(self) -> _Event:
        return self.new_event()  # Queued work holds its memory.

    @_locked
    def record(self, event: _Event, stream: int, external: bool = False) -> None:
        self._current("an event", event.ordinal)
        queue = self._stream(stream)
        if external:
            _capture_of(queue).add(queue, functools.partial(self.record, event))
        elif queue.capture is not None:
            event.mark = queue.capture.mark(queue)
        else:
            if event.is_timed:
                stamp = Task("an event", (), lambda: setattr(event, "time", time.perf_counter()))
                self._timeline.enqueue(queue, stamp)
            event.mark = self._timeline.mark(queue)

    @_locked
    def wait(self, event: _Event, stream: int, external: bool = False) -> None:
        waiting = self._stream(stream)
        if external:
            _capture_of(waiting).add(waiting, functools.partial(self.wait, event))
        elif isinstance(event.mark, Captured):
            event.mark.capture.wait(waiting, event.mark)
        elif event.mark is not None:
            self._timeline.wait(waiting, event.mark)

    @_locked
    def finish_event(self, event: _Event) -> None:
        self._refuse_in_capture("making the host wait")
        if isinstance(event.mark, Captured):
            raise event.mark.capture.invalidated("the host cannot wait for an event that was captured")
        if event.mark is not None:
            self._timeline.finish(event.mark)

    @_locked
    def finish_stream(self, stream: int) -> None:
        self._refuse_in_capture("making the host wait")
        self._timeline.finish(self._timeline.mark(self._stream(stream)))

    def seconds_between(self, start: _Event, end: _Event) -> float:
        if start.time is None or end.time is None:
            raise violation("only timed events that have happened can be compared")
        return end.time - start.time

    @_locked
    def copy(self, target: int, source: int, nbytes: int, direction: Direction, stream: int) -> None:
        what, ordinal = f"a copy of {nbytes:,} bytes", self._current()
        host = {Direction.UPLOAD: source, Direction.DOWNLOAD: target}.get(direction)
        is_pageable = host is not None and self.memory.find(host) is None
        accesses = []
        for address, writes in ((source, False), (target, True)):
            is_host = direction == (Direction.DOWNLOAD if writes else Direction.UPLOAD)
            if not (is_host and is_pageable):
                accesses += self.memory.access(what, PINNED if is_host else ordinal, address, nbytes, writes)
        if host is None and abs(target - source) < nbytes:
            raise violation(f"{what} overlaps itself")
        if is_pageable and (capture := self._stream(stream).capture):
            raise capture.invalidated("a copy of host memory that is not pinned cannot be captured")
        data = ctypes.string_at(source, nbytes) if is_pageable and direction == Direction.UPLOAD else source
        self._enqueue(stream, Task(what, accesses, functools.partial(ctypes.memmove, target, data, nbytes)))
        if is_pageable and direction == Direction.DOWNLOAD:
            self.finish_stream(stream)

    @_locked
    def copy_from_peer(self, target: int, source: int, peer: int, nbytes: int, stream: int) -> None:
        what = f"a copy of {nbytes:,} bytes from cuda:{peer}"
        if capture := self._stream(stream).capture:
            raise capture.invalidated(f"{what} cannot be captured")
        accesses = self.memory.access(what, peer, source, nbytes)
        accesses += self.memory.access(what, self._current(), target, nbytes, writes=True)
        self._enqueue(stream, Task(what, accesses, functools.partial(ctypes.memmove, target, source, nbytes)))

    @_locked
    def clear(self, address: int, nbytes: int, stream: int) -> None:
        accesses = self.memory.access("a fill", self._current(), address, nbytes, writes=True)
        self._enqueue(stream, Task("a fill", accesses, functools.partial(ctypes.memset, address, 0, nbytes)))

    @_locked
    def gather(self, target: int, source: int, view: StridedView, stream: int) -> None:
        what, ordinal, (start, nbytes) = "a dense copy", self._current(), view.span()
        accesses = self.memory.access(what, ordinal, source + start, nbytes)
        accesses += self.memory.access(
            what, ordinal, target, math.prod(view.shape) * view.itemsize, writes=True
        )
        self._enqueue(
            stream, Task(what, accesses, functools.partial(CpuAllocator().gather, target, source, view))
        )

    def _enqueue(self, stream: int, task: Task) -> None:
        self._timeline.enqueue(self._stream(stream), task)

    def load(self, code: CudaCode, names: Sequence[str]) -> dict[str, Any]:
        runner = _kernel_runner(code)
        return {name: _Kernel(self._current(), name, runner) for name in names}

    @_locked
    def launch(
        self, kernel: _Kernel, geometry: Geometry, pointers: array[int], extents: Extents, stream: int
    ) -> None:
        self._enqueue(stream, self._launch_task(kernel, geometry, pointers, extents))

    def _launch_task(
        self, kernel: _Kernel, geometry: Geometry, pointers: array[int], extents: Extents
    ) -> Task:
        what = f"kernel {kernel.name}"
        ordinal = self._current(what, kernel.ordinal)
        _check_launch(what, geometry, 8 * len(pointers))
        parameters = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        buffers = list(zip(parameters, (8, *extents.written, *extents.read), strict=False))
        accesses, written = [], len(extents.written)
        for position, (address, nbytes) in enumerate(buffers):
            if position:
                accesses += self.memory.access(what, ordinal, address, nbytes, writes=position <= written)
            else:  # Kernels that cannot fail share a fault word, which is no race.
                self.memory.access(what, PINNED, address, nbytes)
            if nbytes and address % (GPU_ALIGNMENT if position else 8):
                raise violation(f"{what} was given the address {address:#x}, which is not aligned")
        run = functools.partial(kernel.runner.launch, kernel.name, geometry, parameters, buffers, written)
        return Task(what, accesses, run)

    def open_library(self, library: Any, most: int | None = None) -> int:
        self._refuse_in_capture("starting a library")
        return self._current()

    @_locked
    def call(self, routine: CudaRoutine, opened: int, stream: int) -> None:
        what, ordinal = f"a call of {routine.tag}", self._current("a library's handle", opened)
        try:
            touched = routine.touched()
        except ValueError as error:
            raise violation(f"{what} {error}") from None
        writes, reads, extents, _ = routine.flattened()
        for address, nbytes in zip(writes + reads, extents, strict=True):
            self.memory.access(what, ordinal, address, nbytes)
        accesses = [access for part in touched for access in self.memory.access(what, ordinal, *part)]
        self._enqueue(stream, Task(what, accesses, routine.emulate))

    @_locked
    def capture_of(self, stream: int) -> int | None:
        capture = self._stream(stream).capture
        return capture.number if capture else None

    @_locked
    def begin_capture(self, stream: int) -> Capture:
        queue = self._stream(stream)
        if stream == DEFAULT_STREAM or queue.capture is not None:
            raise violation("neither the default stream nor one that is being captured can start a capture")
        return Capture(next(self._capture_numbers), queue)

    # A node gives its entries when it is put in a graph.

    def kernel_node(self, *launch: Any) -> Callable[[], list[Entry]]:
        return lambda: [self._launch_task(*launch)]

    def capture(self, enqueue: Callable[[int], object], stream: int) -> Callable[[], list[Entry]] | None:
        self._refuse_in_capture("another capture")
        capture = self.begin_capture(stream)
        self._thread.is_capturing = True
        try:
            enqueue(stream)
        finally:
            self._thread.is_capturing = False
            entries = capture.end()
        return entries.copy if entries else None

    @_locked
    def instantiate(self, nodes: Sequence[Callable[[], list[Entry]]]) -> _Graph:
        return _Graph(self._current(), [node() for node in nodes])

    @_locked
    def update(self, graph: _Graph, position: int, node: Callable[[], list[Entry]]) -> bool:
        self._current("a graph", graph.ordinal)
        entries = node()
        if len(entries) != len(graph.nodes[position]):
            return False
        graph.nodes[position] = entries
        return True

    @_locked
    def replay(self, graph: _Graph, stream: int) -> None:
        if capture := self._stream(stream).capture:
            raise capture.invalidated("the launch of a graph cannot be captured")
        self._current("a graph", graph.ordinal)
        self.memory.collect()
        self.replays += 1
        for entry in itertools.chain(*graph.nodes):
            if isinstance(entry, Task):
                self._enqueue(stream, entry)
            else:
                entry(stream)


def _capture_of(stream: Stream) -> Capture:
    if stream.capture is None:
        raise violation("an external event needs a stream that is being captured")
    return stream.capture


def _check_launch(what: str, geometry: Geometry, parameter_bytes: int) -> None:
    for name, count, limit in (
        ("blocks", geometry.blocks, MAX_BLOCKS),
        ("threads in a block", geometry.threads, MAX_THREADS),
    ):
        if not 1 <= count <= limit:
            raise violation(f"{what} has {count} {name}, but CUDA allows from 1 to {limit}")
    if parameter_bytes > MAX_PARAMETER_BYTES:
        raise violation(
            f"{what} has {parameter_bytes} bytes of parameters, but CUDA allows {MAX_PARAMETER_BYTES}"
        )
