"""The steps that involve a GPU, in the form in which they run on one frame."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from devir.runtime.cuda.driver.interface import Direction, Driver
from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.installation import Installation
from devir.runtime.cuda.streams import Queue, Queues
from devir.runtime.device import CPU
from devir.runtime.execute import steps
from devir.runtime.plan import (
    Allocate,
    Copy,
    CpuLaunch,
    CudaLaunch,
    Gemm,
    Matrices,
    Plan,
    Read,
    Record,
    State,
    Step,
    Stream,
    Wait,
)

# Launching a graph costs about as much as launching two kernels.
SHORTEST_GRAPH = 3

# Puts a step in the stream that it is given.
Enqueue = Callable[[int], object]


def stream_of(step: Step) -> Stream:
    if isinstance(step, Copy):
        return Stream.of_copy(step.source_device, step.target_device)
    if isinstance(step, Record | Wait):
        return step.stream
    return Stream(step.device if isinstance(step, CudaLaunch | Gemm) else CPU)


def is_for_host(step: Step) -> bool:
    """Whether it needs no driver."""
    return stream_of(step).device.is_cpu and not isinstance(step, Wait)


def batched(plan: Plan) -> list[list[Step]]:
    """Runs of CPU launches, runs that one graph can replay, and the other steps one by one.

    A graph keeps its parameters, so it leaves out the steps that are given the address of an argument or a
    result, or a value that was read. That costs a few launches, and no copy.
    """
    changing = {argument.slot for argument in plan.arguments if argument.device is not None}
    changing |= {step.slot for step in plan.steps if isinstance(step, Allocate | Read)}

    def run_of(step: Step) -> Stream | None:
        if isinstance(step, CudaLaunch | Gemm):
            given = (
                (step.a.buffer, step.b.buffer, step.c.buffer) if isinstance(step, Gemm) else step.arguments
            )
            return stream_of(step) if changing.isdisjoint(given) else None
        return Stream(CPU) if isinstance(step, CpuLaunch) else None

    groups: list[list[Step]] = []
    first_writes = _first_writes(plan)
    stretches = itertools.accumulate(id(step) in first_writes for step in plan.steps)
    keys = {id(step): (run_of(step), stretch) for step, stretch in zip(plan.steps, stretches, strict=True)}
    running = (step for step in plan.steps if not isinstance(step, Allocate))
    for (stream, _), run in itertools.groupby(running, lambda step: keys[id(step)]):
        group: list[Step] = list(run)
        is_whole = stream is not None and (stream.device.is_cpu or len(group) >= SHORTEST_GRAPH)
        groups += [group] if is_whole else steps.one_by_one(group)
    return groups


def checkpoints(plan: Plan, groups: Sequence[Sequence[Step]]) -> list[int]:
    """The groups before which to look for faults, lest a call that fails change its state or arguments."""
    first_writes = _first_writes(plan)
    return [position for position, group in enumerate(groups) if id(group[0]) in first_writes]


def _first_writes(plan: Plan) -> set[int]:
    """The ids of the first kernel, and of the first copy, that write to state or to an argument."""
    lasting = {argument.slot for argument in plan.arguments if argument.written}
    lasting |= {binding.slot for binding in plan.bindings if isinstance(binding, State)}
    kernels = (s for s in plan.steps if isinstance(s, CpuLaunch | CudaLaunch) and s.arguments[0] in lasting)
    copies = (step for step in plan.steps if isinstance(step, Copy) and step.target in lasting)
    return {id(step) for found in (kernels, copies) if lasting for step in itertools.islice(found, 1)}


class Work:
    """Makes the actions of one lane."""

    def __init__(self, installation: Installation, plan: Plan, queues: Queues, faults: Faults) -> None:
        self._driver, self._kernels = installation.machine.driver, installation.kernels
        self._queues, self._faults = queues, faults
        self._blas = {}
        for device in dict.fromkeys(step.device for step in plan.steps if isinstance(step, Gemm)):
            with self._driver.on(device.index or 0):
                budget = installation.budgets.get(device)
                self._blas[device] = self._driver.new_blas(budget.workspace if budget else None)

    def action(self, group: Sequence[Any], words: array[int]) -> steps.Action:
        driver, step = self._driver, group[0]
        if isinstance(step, Wait) and step.stream.device.is_cpu:
            return functools.partial(driver.finish_event, self._queues.events[step.event])
        queue, enqueues = self._queues.of[stream_of(step)], [self._enqueue(each, words) for each in group]
        if len(group) > 1:
            return _Replay(driver, queue, enqueues)
        (enqueue,) = enqueues

        def run() -> None:
            driver.select(queue.ordinal)
            enqueue(queue.handle)

        return run

    def _enqueue(self, step: Step, words: array[int]) -> Enqueue:
        if isinstance(step, CudaLaunch):
            return self._launch(step, words)
        if isinstance(step, Gemm):
            return functools.partial(_gemm, self._driver, self._blas[step.device], step, words)
        if isinstance(step, Copy):
            return functools.partial(_copy, self._driver, step, words)
        assert isinstance(step, Record | Wait)
        method = self._driver.record if isinstance(step, Record) else self._driver.wait
        return functools.partial(method, self._queues.events[step.event])

    def _launch(self, step: CudaLaunch, words: array[int]) -> Enqueue:
        x, y, z = (words[slot] for slot in step.grid)
        if 0 in (x, y, z):
            return lambda stream: None
        # The parameters are read from the frame itself, except the fault word's address.
        pointers = array("q", [0, *(words.buffer_info()[0] + 8 * slot for slot in step.arguments)])
        fault = array("q", [self._faults.address(step)])
        pointers[0] = fault.buffer_info()[0]
        kernel, extents = self._kernels[step.device][step.kernel], [words[slot] for slot in step.extents]
        launch: Any = functools.partial(self._driver.launch, kernel, (x, y, z), step.block, pointers, extents)
        launch.pointees = words, fault
        return launch


class _Replay:
    """Sizes that come once are launched step by step. When they come again, they are captured."""

    def __init__(self, driver: Driver, queue: Queue, enqueues: list[Enqueue]) -> None:
        self._driver, self._queue, self._enqueues = driver, queue, enqueues
        self._has_run, self._graph = False, None

    def __call__(self) -> None:
        self._driver.select(self._queue.ordinal)
        if not self._has_run:
            self._enqueue(self._queue.handle)
            self._has_run = True
            return
        if self._graph is None:
            self._graph = self._driver.capture(self._enqueue)
        self._driver.replay(self._graph, self._queue.handle)

    def _enqueue(self, stream: int) -> None:
        for enqueue in self._enqueues:
            enqueue(stream)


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


def _gemm(driver: Driver, blas: Any, step: Gemm, words: array[int], stream: int) -> None:
    m, n, k, batch = words[step.m], words[step.n], words[step.k], words[step.batch]
    if 0 in (m, n, batch):
        return
    a, b, c = (_resolved(each, words) for each in (step.a, step.b, step.c))
    if k:
        driver.gemm(blas, replace(step, m=m, n=n, k=k, batch=batch, a=a, b=b, c=c), stream)
    elif not step.accumulate:
        # cuBLAS may return at once from an empty sum, and leave `c` as it was.
        if c.leading == m or n == 1:
            m, n = m * n, 1
        if n == 1 and c.stride == m:
            m, batch = m * batch, 1
        for matrix, column in itertools.product(range(batch), range(n)):
            first = c.offset + matrix * c.stride + column * c.leading
            driver.clear(c.buffer + first * c.dtype.itemsize, m * c.dtype.itemsize, stream)


def _resolved(of: Matrices, words: array[int]) -> Matrices:
    leading = words[of.leading] or 1
    return Matrices(words[of.buffer], words[of.extent], of.dtype, words[of.offset], leading, words[of.stride])
