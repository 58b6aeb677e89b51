"""Emulated streams. Work runs only when the host waits for it, and races are found by vector clocks."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from devir.runtime.cuda.emulator.memory import Access, violation
from devir.runtime.errors import Error

# For each stream, how many of its entries are certain to have ended.
Clock = dict["Stream", int]


class Task(NamedTuple):
    what: str
    accesses: Sequence[Access]
    run: Callable[[], object]


class Mark(NamedTuple):
    """A place in a stream, and all that has ended once the stream is there."""

    stream: Stream
    clock: Clock


@dataclass(eq=False)
class Stream:
    ordinal: int
    clock: Clock = field(default_factory=dict)
    pending: collections.deque[Task | Mark] = field(default_factory=collections.deque)
    ended: int = 0
    capture: Capture | None = None

    @property
    def issued(self) -> int:
        return self.ended + len(self.pending)


# What a graph holds: work, or an external event's record or wait, which is given the stream's handle.
Entry = Task | Callable[[int], object]


class Captured(NamedTuple):
    """In place of a mark, for an event that was recorded in a capture."""

    capture: Capture
    earlier: frozenset[int]  # the positions of the entries that come before it


class Capture:
    """Other streams join it by waiting for its events. A replay runs the entries in the order they came."""

    def __init__(self, number: int, origin: Stream) -> None:
        self.number, self.entries = number, list[Entry]()
        self.is_valid, self._is_open = True, True
        self._origin, origin.capture = origin, self
        self._earlier: dict[Stream, set[int]] = {origin: set()}

    def invalidated(self, reason: str) -> Error:
        self.is_valid = False
        return violation(reason)

    def add(self, stream: Stream, entry: Entry) -> None:
        for position, other in enumerate(self.entries):
            if position not in self._earlier[stream] and isinstance(entry, Task) and isinstance(other, Task):
                _check_apart(entry, other)
        self._earlier[stream].add(len(self.entries))
        self.entries.append(entry)

    def mark(self, stream: Stream) -> Captured:
        return Captured(self, frozenset(self._earlier[stream]))

    def wait(self, stream: Stream, mark: Captured) -> None:
        if not self._is_open or stream.capture not in (None, self):
            raise self.invalidated("a stream waits for an event of a capture that it cannot join")
        stream.capture = self
        self._earlier.setdefault(stream, set()).update(mark.earlier)

    def end(self) -> list[Entry]:
        self._is_open = False
        for stream in self._earlier:
            stream.capture = None
        if self.is_valid and len(self._earlier[self._origin]) < len(self.entries):
            raise self.invalidated("a capture ended before its first stream had waited for the others")
        return self.entries


@dataclass
class _Uses:
    """One stream's uses of one block: the latest of all, and the latest of each range and kind."""

    latest: int = 0
    ranges: dict[tuple[int, int, bool], tuple[int, str]] = field(default_factory=dict)


class Timeline:
    def __init__(self) -> None:
        self._host: Clock = {}

    def enqueue(self, stream: Stream, task: Task) -> None:
        if stream.capture is not None:
            stream.capture.add(stream, task)
            return
        _merge(stream.clock, self._host)
        for access in task.accesses:
            _check_ordered(stream, task, access)
        stream.pending.append(task)
        for block, start, end, writes in task.accesses:
            uses = block.uses.setdefault(stream, _Uses())
            uses.latest = stream.issued
            uses.ranges[start, end, writes] = stream.issued, task.what

    def mark(self, stream: Stream) -> Mark:
        _refuse_in_capture(stream)
        return Mark(stream, stream.clock | {stream: stream.issued})

    def wait(self, stream: Stream, mark: Mark) -> None:
        _refuse_in_capture(stream)
        if mark.stream is not stream:
            _merge(stream.clock, mark.clock)
            stream.pending.append(mark)

    def finish(self, mark: Mark) -> None:
        """Run what `mark` depends on, and nothing else. The first failure is raised at the end."""
        goals, failures = [mark], []
        while goals:
            stream, clock = goals[-1]
            if stream.ended >= clock[stream]:
                goals.pop()
                continue
            entry = stream.pending[0]
            if isinstance(entry, Mark) and entry.stream.ended < entry.clock[entry.stream]:
                goals.append(entry)
                continue
            stream.pending.popleft()
            stream.ended += 1
            if isinstance(entry, Task):
                try:
                    entry.run()
                except Error as error:
                    failures.append(error)
        _merge(self._host, mark.clock)
        if failures:
            raise failures[0]


def _merge(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        if count > clock.get(stream, 0):
            clock[stream] = count


def _refuse_in_capture(stream: Stream) -> None:
    if stream.capture is not None:
        raise stream.capture.invalidated("a stream that is being captured is cut off from work outside it")


def _check_apart(task: Task, other: Task) -> None:
    for a, b in itertools.product(task.accesses, other.accesses):
        if (a.writes or b.writes) and a.start < b.end and b.start < a.end:
            raise violation(
                f"{task.what} and {other.what} race in two branches of a graph; a wait is missing"
            )


def _check_ordered(stream: Stream, task: Task, access: Access) -> None:
    if access.block.is_freed:
        raise violation(f"{task.what} uses memory that was freed after its graph was captured")
    for other, uses in access.block.uses.items():
        known = stream.clock.get(other, 0)
        if other is stream or uses.latest <= known:
            continue
        for (start, end, writes), (count, what) in uses.ranges.items():
            if count > known and (writes or access.writes) and start < access.end and access.start < end:
                mine, theirs = ("writes" if each else "reads" for each in (access.writes, writes))
                raise violation(
                    f"{task.what} {mine} bytes in {access.block.place} that {what} {theirs} in another "
                    "stream, and no event orders the two; a wait is missing"
                )
