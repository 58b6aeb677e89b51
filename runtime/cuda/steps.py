"""The steps that involve a GPU, in the form in which they run on one frame."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from devir.runtime.cuda.driver.interface import Driver
from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.graphs import Replay
from devir.runtime.cuda.streams import OpenStream, Streams
from devir.runtime.cuda.work import CopyWork, GpuWork, KernelWork, LibraryWork
from devir.runtime.device import Device
from devir.runtime.execute.backend import Action
from devir.runtime.plan import (
    Budget,
    Copy,
    Graph,
    Launch,
    LibraryCall,
    Record,
    Slot,
    Step,
    Stream,
    Wait,
    stream_of,
)


class StepBinder:
    def __init__(
        self,
        driver: Driver,
        kernels: Mapping[Device, Mapping[str, Any]],
        budgets: Mapping[Device, Budget],
        streams: Streams,
        faults: Faults,
    ) -> None:
        self._driver, self._kernels, self._budgets = driver, kernels, budgets
        self._streams, self._faults = streams, faults
        self._libraries: dict[tuple[Any, Device], Any] = {}
        self._events: dict[int, Any] = {}  # of the plan that is being prepared

    def prepare(self, step: Step, varying: set[Slot]) -> Callable[[array[int]], Action]:
        """`varying` are the slots that may change between two calls on one frame."""
        driver = self._driver
        if isinstance(step, Record):
            self._events[step.event] = self._streams.new_event(step.stream.device)
        if isinstance(step, Wait) and step.stream.device.is_cpu:
            finish = functools.partial(driver.finish_event, self._events[step.event])
            return lambda words: finish
        stream = self._streams[stream_of(step)]
        if isinstance(step, Record | Wait):
            enqueue = driver.record if isinstance(step, Record) else driver.wait
            action = functools.partial(_run, self._streams, stream, enqueue, self._events[step.event])
            return lambda words: action
        if isinstance(step, Graph):
            works = [self._work(each, varying) for each in step.steps]
            # CUDA cannot capture its default stream, which may be the caller's.
            side = self._streams[Stream(step.stream.device, "capture")]
            return functools.partial(Replay, driver, self._streams, stream, side, works)
        assert isinstance(step, Copy | Launch | LibraryCall)
        work = self._work(step, varying)
        return lambda words: functools.partial(_run, self._streams, stream, work.enqueue, words)

    def _work(self, step: Copy | Launch | LibraryCall, varying: set[Slot]) -> GpuWork:
        if isinstance(step, Launch):
            kernel = self._kernels[step.device][step.kernel]
            return KernelWork(self._driver, varying, step, kernel, self._faults.address(step))
        if isinstance(step, LibraryCall):
            return LibraryWork(self._driver, varying, step, self._library(step))
        return CopyWork(self._driver, varying, step)

    def _library(self, step: LibraryCall) -> Any:
        routine: Any = step.routine
        if (routine.library, step.device) not in self._libraries:
            budget = self._budgets.get(step.device)
            with self._driver.on(step.device.index or 0):
                opened = self._driver.open_library(routine.library, budget.workspace if budget else None)
            self._libraries[routine.library, step.device] = opened
        return self._libraries[routine.library, step.device]


def _run(streams: Streams, stream: OpenStream, enqueue: Callable[[Any, int], object], operand: Any) -> None:
    enqueue(operand, streams.select(stream))
