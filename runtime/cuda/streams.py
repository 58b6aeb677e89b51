"""A context's streams, and how a call begins and ends in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devir.runtime.cuda.driver.interface import DEFAULT_STREAM, Driver
from devir.runtime.device import Device
from devir.runtime.errors import DeviceError, Error
from devir.runtime.plan import Stream


class OpenStream:
    """A stream of the plan. A compute stream's `handle` is the caller's, so it is set for each call."""

    __slots__ = ("_owned", "handle", "ordinal")

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self.ordinal, self.handle = stream.device.index or 0, DEFAULT_STREAM
        if stream.role != "compute":
            with driver.on(self.ordinal):
                self._owned = driver.new_stream()
            self.handle = self._owned.value


class Caller(NamedTuple):
    """How a call meets its caller on one GPU. The functions find the streams in which the caller uses it."""

    compute: OpenStream
    ended: Any  # the fence at which the last call ended
    joined: Any  # an event for other uses
    first: Callable[[], int]  # The call runs in this one.
    others: Sequence[Callable[[], int]]


class Streams(dict[Stream, OpenStream]):
    """A plan orders all its work after what its compute streams held, and before what they are given next.

    So calls follow each other, and the caller's own work, if their compute streams do. In a caller's capture,
    the events that see to this become nodes of its graph, so that each replay takes its turn as a call does.
    """

    def __init__(self, driver: Driver, gpus: Sequence[Device]) -> None:
        self._driver = driver
        self._events = {}
        for gpu in gpus:
            with driver.on(gpu.index or 0):
                self._events[gpu] = driver.new_fence(), driver.new_event()
        self._selected: int | None = None
        self.is_open = False  # whether a call has begun, and not ended
        self.capture: int | None = None  # the number of the caller's capture that this call is part of
        self.captured_calls = 0
        self._last_captured: tuple[int, Any] | None = None  # its capture, and the event at which it ended

    def __missing__(self, stream: Stream) -> OpenStream:
        return self.setdefault(stream, OpenStream(self._driver, stream))

    def new_event(self, device: Device) -> Any:
        with self._driver.on(device.index or 0):
            return self._driver.new_event()

    def caller(self, gpu: Device, finders: Sequence[Callable[[], int]]) -> Caller:
        return Caller(self[Stream(gpu)], *self._events[gpu], finders[0], finders[1:])

    def select(self, stream: OpenStream) -> int:
        """Make its GPU the current one during a call, and give its handle."""
        if stream.ordinal != self._selected:
            self._driver.select(stream.ordinal)
            self._selected = stream.ordinal
        return stream.handle

    def begin(self, callers: Sequence[Caller], not_capturable: str | None) -> None:
        """`not_capturable` is why the call cannot be part of a capture, with the remedy."""
        driver, self.capture, self._selected = self._driver, None, None
        for compute, ended, joined, first, others in callers:
            self.select(compute)
            compute.handle = stream = first()
            for each in (stream, *[other() for other in others]) if others else (stream,):
                if each != DEFAULT_STREAM and (capture := driver.capture_of(each)) is not None:
                    if not_capturable:
                        raise DeviceError(f"this call cannot be part of a graph capture: {not_capturable}")
                    self._begin_captured(capture, ended, stream)
                    return
            driver.wait(ended, stream)
            for other in others:
                driver.record(joined, other())
                driver.wait(joined, stream)
        self.is_open = True

    def _begin_captured(self, capture: int, ended: Any, stream: int) -> None:
        self.capture = capture
        self.captured_calls += 1
        if self._last_captured and self._last_captured[0] == capture:
            # Two streams of one capture become branches of its graph, which would share the arena.
            self._driver.wait(self._last_captured[1], stream)
        else:
            self._driver.wait(ended, stream, external=True)

    def end(self, callers: Sequence[Caller]) -> None:
        driver = self._driver
        for compute, ended, _, _, others in callers:
            driver.record(ended, self.select(compute), self.capture is not None)
            for other in others:
                driver.wait(ended, other())
            if self.capture is not None:
                self._last_captured = self.capture, driver.new_event()
                driver.record(self._last_captured[1], compute.handle)
            compute.handle = DEFAULT_STREAM  # The caller may destroy its own once the call has returned.
        self.is_open = False

    def finish(self) -> None:
        """Make the host wait for the calls so far, and for the replays of those that were captured."""
        for gpu, (ended, _) in self._events.items():
            with self._driver.on(gpu.index or 0):
                self._driver.finish_event(ended)

    def abandon(self) -> None:
        """Wait for a call that broke off, whose memory is about to be freed or used again."""
        for stream, opened in self.items():
            if self.is_open:  # Otherwise nothing is under way, and waiting might invalidate a capture.
                with contextlib.suppress(Error):  # What went wrong first is already being reported.
                    self._driver.finish_stream(self.select(opened))
            if stream.role == "compute":
                opened.handle = DEFAULT_STREAM
        self.is_open = False
