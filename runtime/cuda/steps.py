"""The steps that involve a GPU, in the form in which they run on one frame."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from devir.runtime.cuda.driver.interface import Direction, Driver, Extents, Geometry
from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.streams import OpenStream, Streams
from devir.runtime.device import Device
from devir.runtime.errors import Error
from devir.runtime.execute.backend import Action
from devir.runtime.plan import Budget, Copy, Graph, Launch, LibraryCall, Record, Step, Wait

# Puts a step, on the words of one frame, in the stream that it is given.
Enqueue = Callable[[int], object]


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

    def prepare(self, step: Step) -> Callable[[array[int]], Action]:
        driver = self._driver
        if isinstance(step, Record):
            self._events[step.event] = self._streams.new_event(step.stream.device)
        elif isinstance(step, Wait) and step.stream.device.is_cpu:
            finish = functools.partial(driver.finish_event, self._events[step.event])
            return lambda words: finish
        stream = self._streams.of_step(step)
        if isinstance(step, Graph):
            binders = [self._enqueuer(each) for each in step.steps]
            return lambda words: _Replay(driver, stream, [bind(words) for bind in binders])
        bind = self._enqueuer(step)
        return lambda words: functools.partial(_run, driver, stream, bind(words))

    def _enqueuer(self, step: Step) -> Callable[[array[int]], Enqueue]:
        driver = self._driver
        if isinstance(step, Launch):
            if len(step.geometry) not in (2, 3):
                raise Error(
                    f"the launch of {step.kernel} needs blocks, threads and any shared bytes as its geometry"
                )
            return functools.partial(self._launch, step)
        if isinstance(step, LibraryCall):
            opened = self._library(step)
            return lambda words: functools.partial(_call, driver, step.routine, opened, words)
        if isinstance(step, Copy):
            return lambda words: functools.partial(_copy, driver, step, words)
        assert isinstance(step, Record | Wait)
        enqueue = functools.partial(
            driver.record if isinstance(step, Record) else driver.wait, self._events[step.event]
        )
        return lambda words: enqueue

    def _library(self, step: LibraryCall) -> Any:
        routine: Any = step.routine
        if (routine.library, step.device) not in self._libraries:
            budget = self._budgets.get(step.device)
            with self._driver.on(step.device.index or 0):
                opened = self._driver.open_library(routine.library, budget.workspace if budget else None)
            self._libraries[routine.library, step.device] = opened
        return self._libraries[routine.library, step.device]

    def _launch(self, step: Launch, words: array[int]) -> Enqueue:
        geometry = Geometry(*(words[slot] for slot in step.geometry))
        if geometry.blocks == 0:
            return lambda stream: None
        # The parameters are read from the frame itself, except the fault word's address.
        pointers = array("q", [0, *(words.buffer_info()[0] + 8 * slot for slot in step.arguments)])
        fault = array("q", [self._faults.address(step)])
        pointers[0] = fault.buffer_info()[0]
        sizes = [words[slot] for slot in step.extents]
        extents = Extents(sizes[: len(step.writes)], sizes[len(step.writes) :])
        launch: Any = functools.partial(
            self._driver.launch, self._kernels[step.device][step.kernel], geometry, pointers, extents
        )
        launch.pointees = words, fault
        return launch


def _run(driver: Driver, stream: OpenStream, enqueue: Enqueue) -> None:
    driver.select(stream.ordinal)
    enqueue(stream.handle)


class _Replay:
    """Sizes that come once are launched step by step. When they come again, they are captured."""

    def __init__(self, driver: Driver, stream: OpenStream, enqueues: list[Enqueue]) -> None:
        self._driver, self._stream, self._enqueues = driver, stream, enqueues
        self._has_run, self._graph = False, None

    def __call__(self) -> None:
        self._driver.select(self._stream.ordinal)
        if not self._has_run:
            self._enqueue(self._stream.handle)
            self._has_run = True
            return
        if self._graph is None:
            self._graph = self._driver.capture(self._enqueue)
        self._driver.replay(self._graph, self._stream.handle)

    def _enqueue(self, stream: int) -> None:
        for enqueue in self._enqueues:
            enqueue(stream)


def _call(driver: Driver, routine: Any, opened: Any, words: array[int], stream: int) -> None:
    routine.mapped(words.__getitem__).enqueue(driver, opened, stream)


def _copy(driver: Driver, step: Copy, words: array[int], stream: int) -> None:
    target, source, nbytes = words[step.target], words[step.source], words[step.nbytes]
    if nbytes == 0:
        return
    if step.source_device.is_cpu or step.target_device.is_cpu:
        direction = Direction.UPLOAD if step.source_device.is_cpu else Direction.DOWNLOAD
        driver.copy(target, source, nbytes, direction, stream)
    elif step.source_device == step.target_device:
        driver.copy(target, source, nbytes, Direction.WITHIN, stream)
    else:
        driver.copy_from_peer(target, source, step.source_device.index or 0, nbytes, stream)
