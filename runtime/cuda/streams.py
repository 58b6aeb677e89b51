"""A context's streams, and how a call begins and ends in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devir.runtime.cuda.driver.interface import DEFAULT_STREAM, Driver
from devir.runtime.device import Device
from devir.runtime.errors import Error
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


# For each GPU, ways to find the streams in which the caller uses it. The call runs in the first.
Callers = Mapping[Device, Sequence[Callable[[], int]]]


class Streams(dict[Stream, OpenStream]):
    """A plan orders all its work after what its compute streams held, and before what they are given next.

    So calls follow each other, and the caller's own work, if their compute streams do.
    """

    def __init__(self, driver: Driver, gpus: Sequence[Device]) -> None:
        self._driver = driver
        # With the event at which the last call ended, and one for joining the caller's other streams.
        self._compute = {gpu: (self[Stream(gpu)], self.new_event(gpu), self.new_event(gpu)) for gpu in gpus}

    def __missing__(self, stream: Stream) -> OpenStream:
        return self.setdefault(stream, OpenStream(self._driver, stream))

    def of_step(self, step: Any) -> OpenStream:
        return self[getattr(step, "stream", None) or Stream(step.device)]

    def new_event(self, device: Device) -> Any:
        with self._driver.on(device.index or 0):
            return self._driver.new_event()

    def begin(self, callers: Callers) -> None:
        driver = self._driver
        for gpu, (first, *others) in callers.items():
            stream, ended, joined = self._compute[gpu]
            stream.handle = first()
            driver.select(stream.ordinal)
            driver.wait(ended, stream.handle)
            for other in others:
                driver.record(joined, other())
                driver.wait(joined, stream.handle)

    def end(self, callers: Callers, finish: bool) -> None:
        """With `finish`, the host waits for the call's work."""
        driver = self._driver
        for gpu, (_, *others) in callers.items():
            stream, ended, _ = self._compute[gpu]
            driver.select(stream.ordinal)
            driver.record(ended, stream.handle)
            for other in others:
                driver.wait(ended, other())
        for gpu in callers if finish else ():
            driver.finish_event(self._compute[gpu][1])

    def abandon(self) -> None:
        """Wait for a call that broke off, whose memory is about to be freed or used again."""
        for stream in self.values():
            # What went wrong first is already being reported.
            with contextlib.suppress(Error):
                self._driver.select(stream.ordinal)
                self._driver.finish_stream(stream.handle)
        self.forget_callers()

    def forget_callers(self) -> None:
        """They may destroy their streams once the call has returned."""
        for stream, _, _ in self._compute.values():
            stream.handle = DEFAULT_STREAM
