"""A lane's streams and events, and how a call begins and ends in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from devir.runtime.cuda.driver.interface import DEFAULT_STREAM, Driver
from devir.runtime.device import Device
from devir.runtime.errors import Error
from devir.runtime.plan import Copy, Plan, Record, Stream, Wait


class Queue:
    """A stream of the plan. A compute stream's `handle` is the caller's, so it is set for each call."""

    __slots__ = ("_owned", "handle", "ordinal")

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self.ordinal, self.handle = stream.device.index or 0, DEFAULT_STREAM
        if stream.role != "compute":
            with driver.on(self.ordinal):
                self._owned = driver.new_stream()
            self.handle = self._owned.value


# For each GPU, ways to find the streams in which the caller uses it. The call runs in the first.
Callers = Sequence[Sequence[Callable[[], int]]]


class Queues:
    """A plan orders all its work after what its compute streams held, and before what they are given next.

    So calls follow each other, and the caller's own work, if their compute streams do.
    """

    def __init__(self, driver: Driver, plan: Plan, gpus: Sequence[Device]) -> None:
        self._driver = driver
        streams = dict.fromkeys(map(Stream, gpus))
        self.events: dict[int, Any] = {}
        for step in plan.steps:
            if isinstance(step, Copy):
                streams[Stream.of_copy(step.source_device, step.target_device)] = None
            elif isinstance(step, Record | Wait):
                streams[step.stream] = None
            if isinstance(step, Record):
                self.events[step.event] = self._event(step.stream.device)
        self.of = {stream: Queue(driver, stream) for stream in streams if not stream.device.is_cpu}
        # With the event at which the last call ended, and one for joining the caller's other streams.
        self._compute = [(self.of[Stream(gpu)], self._event(gpu), self._event(gpu)) for gpu in gpus]

    def _event(self, device: Device) -> Any:
        with self._driver.on(device.index or 0):
            return self._driver.new_event()

    def begin(self, callers: Callers) -> None:
        driver = self._driver
        for (queue, ended, joined), (first, *others) in zip(self._compute, callers, strict=True):
            queue.handle = first()
            driver.select(queue.ordinal)
            driver.wait(ended, queue.handle)
            for other in others:
                driver.record(joined, other())
                driver.wait(joined, queue.handle)

    def end(self, callers: Callers, finish: bool) -> None:
        """With `finish`, the host waits for the call's work."""
        driver = self._driver
        for (queue, ended, _), (_, *others) in zip(self._compute, callers, strict=True):
            driver.select(queue.ordinal)
            driver.record(ended, queue.handle)
            for other in others:
                driver.wait(ended, other())
        if finish:
            for _, ended, _ in self._compute:
                driver.finish_event(ended)

    def abandon(self) -> None:
        """Wait for a call that broke off, whose memory is about to be freed or used again."""
        for queue in self.of.values():
            # What went wrong first is already being reported.
            with contextlib.suppress(Error):
                self._driver.select(queue.ordinal)
                self._driver.finish_stream(queue.handle)
        self.forget_callers()

    def forget_callers(self) -> None:
        """They may destroy their streams once the call has returned."""
        for queue, _, _ in self._compute:
            queue.handle = DEFAULT_STREAM
