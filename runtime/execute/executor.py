"""Runs a plan on a flat list of arguments."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devir.runtime.call import arguments
from devir.runtime.call.mutation import MutatingLane, mutates
from devir.runtime.cpu import features, linker
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError, Error
from devir.runtime.execute import steps
from devir.runtime.execute.bindings import Bindings
from devir.runtime.execute.state import States
from devir.runtime.execute.turns import SharedLane
from devir.runtime.execute.weights import Weights
from devir.runtime.execute.words import from_word
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.libraries import result_adapter, result_maker
from devir.runtime.memory.storage import Recycler, Storage
from devir.runtime.plan import FAULT_SLOT, Allocate, CpuLaunch, Executable, Plan, Slot, Step

MAX_FRAMES = 256


@dataclass(slots=True)
class Frame:
    """All that follows from one set of argument signatures."""

    words: array[int]
    tensors: list[tuple[Slot, Maker]]
    scalars: list[tuple[int, Slot, DType]]  # with their positions among the results
    actions: list[tuple[steps.Action, Sequence[Any]]]


class Executor:
    """What the calls of one program share: its code and weights, and the lanes that are not in use."""

    def __init__(self, executable: Executable, threads: int, adapter: Adapter) -> None:
        self.plan, self.code = executable.plan, executable.cpu
        self.threads = threads
        self.adapter = adapter  # of the results when no argument is a tensor
        _check_results(self.plan)
        self._kernels = {step.kernel for step in self.plan.steps if isinstance(step, CpuLaunch)}
        self.library: linker.Library | None = None
        self.weights = Weights(self.plan, executable.weights)
        self.states = States(self.plan, self.weights, executable.weights)
        self._installer = None
        if any(not device.is_cpu for device in devices(self.plan)):
            from devir.runtime.cuda.installation import Installer  # It builds on this module.

            self._installer = Installer(executable, self.weights, self.states)
        # A loop that rebinds a name holds one call's results while it makes the next, hence two sets.
        self.recycler = Recycler(2 * len(self.plan.results))
        # Popping and appending are atomic, so a call takes no lock.
        self.idle: list[Lane | MutatingLane | SharedLane] = []
        self._bindings: Bindings | None = None
        self.shared = SharedLane(self) if executable.budgets else None
        self._lock = threading.Lock()
        _executors.add(self)

    @property
    def resident_bytes(self) -> dict[Device, int]:
        """The memory that weights and state take on each device."""
        totals = self.weights.nbytes
        for state in self.states.bindings:
            totals[state.device] = totals.get(state.device, 0) + state.nbytes
        return totals

    def lane_for_calls(self) -> Lane | MutatingLane:
        if not self.states.bindings and not mutates(self.plan):
            return self.new_lane()
        with self.states.lock:
            return MutatingLane(self, self.new_lane())

    def new_lane(self, one_by_one: bool = False) -> Lane:
        """Devices are first needed here, so that a program can be compiled on a machine that lacks them."""
        with self._lock:
            if self.library is None and self._kernels:
                features.check_target(self.code)
                self.library = linker.link(self.code.kernels, self._kernels)
        schedule = functools.partial(
            steps.Schedule, code=self.code, library=self.library, threads=self.threads
        )
        if self._installer is not None:
            from devir.runtime.cuda.context import CudaLane

            return CudaLane(self._installer, schedule, self.adapter, one_by_one)
        with self._lock:
            if self._bindings is None:
                self._bindings = Bindings(self.plan, self.weights.upload() | self.states.place())
        group = steps.one_by_one if one_by_one else steps.batched
        return Lane(self.plan, self._bindings, schedule(group(self.plan.steps)), self.recycler, self.adapter)

    def _after_fork(self) -> None:
        self.idle.clear()  # Value point to a pool whose threads stayed in the parent.
        self.states.lock = threading.RLock()
        self.shared = self.shared and SharedLane(self)
        self._lock = threading.Lock()


class Lane:
    """What one call at a time may use: an arena for each device, and the frames that point into them."""

    is_emulated = False

    def __init__(
        self, plan: Plan, bindings: Bindings, schedule: steps.Schedule, recycler: Recycler, adapter: Adapter
    ) -> None:
        self.frames: dict[tuple[Signature, ...], Frame] = {}
        self._plan = plan
        self._bindings = bindings
        self._schedule = schedule
        self._recycler = recycler
        self._adapter = adapter
        self._readers = [arguments.Readers(argument) for argument in plan.arguments]
        self._argument_slots = [argument.slot for argument in plan.arguments]
        self._nbytes = {step.slot: step.nbytes for step in plan.steps if isinstance(step, Allocate)}
        self._arenas: dict[Slot, Storage] = {}

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The plan's results. Every line here counts in a small call, where zip and enumerate are costly."""
        key: tuple[Signature, ...] = ()
        readings = []
        position = 0
        try:
            for readers in self._readers:
                value = values[position]
                reading = readers[type(value)](value)
                key += (reading[0],)
                readings.append(reading)
                position += 1
        except ArgumentError as error:
            raise arguments.mismatch(readers.argument, str(error)) from None
        except MemoryError:
            raise DeviceError(
                f"argument '{readers.argument.name}': out of memory for its dense copy; use smaller sizes"
            ) from None

        frame = self.frames.get(key) or self._new_frame(key)
        words = frame.words
        words[FAULT_SLOT] = position = 0
        for slot in self._argument_slots:
            words[slot] = readings[position][1]
            position += 1  # noqa: SIM113
        outputs = []
        for slot, make in frame.tensors:
            output, words[slot] = make()
            outputs.append(output)

        for action, group in frame.actions:
            if failed := action():
                raise steps.fault(group[failed - 1], words[FAULT_SLOT])
        for position, slot, dtype in frame.scalars:
            outputs.insert(position, from_word(words[slot], dtype))
        return outputs

    def _new_frame(self, key: tuple[Signature, ...]) -> Frame:
        for argument, signature in zip(self._plan.arguments, key, strict=True):
            arguments.check(argument, signature)
        words = self._bindings.evaluate(key)
        frame = Frame(words, [], [], [])
        adapter = result_adapter(key, self._adapter)
        for position, result in enumerate(self._plan.results):
            if result.device is None:
                frame.scalars.append((position, result.slot, result.dtype))
            else:
                shape, nbytes = tuple(words[slot] for slot in result.shape), words[self._nbytes[result.slot]]
                make = self._maker(adapter, Allocation(result.dtype, shape, result.device, nbytes))
                frame.tensors.append((result.slot, make))
        for arena in self._bindings.arenas:
            words[arena.slot] = self._reserve(arena.slot, words[arena.nbytes], arena.device)
        self._bindings.place_views(words)
        frame.actions = self._actions(words, key)
        if len(self.frames) >= MAX_FRAMES:
            del self.frames[next(iter(self.frames))]
        self.frames[key] = frame
        return frame

    def _maker(self, adapter: Adapter, result: Allocation) -> Maker:
        return result_maker(adapter, result, self._recycler)

    def _actions(
        self, words: array[int], key: tuple[Signature, ...]
    ) -> list[tuple[steps.Action, Sequence[Any]]]:
        return self._schedule.actions(words)

    def _allocate_arena(self, nbytes: int, device: Device) -> Storage:
        return Storage.allocate(nbytes, device)

    def timed(self, action: steps.Action, step: Step) -> tuple[int | None, float]:
        """What the action of one step returns, and its seconds."""
        start = time.perf_counter()
        return action(), time.perf_counter() - start

    def _reserve(self, slot: Slot, nbytes: int, device: Device) -> int:
        if nbytes < 0:
            raise ArgumentError("these arguments give a tensor a negative size; pass sizes of 0 or more")
        if slot not in self._arenas or self._arenas[slot].nbytes < nbytes:
            self.frames.clear()  # They point into the old arena, which is freed first to lower the peak.
            self._arenas.pop(slot, None)
            self._arenas[slot] = self._allocate_arena(nbytes, device)
        return self._arenas[slot].address


def devices(plan: Plan) -> list[Device]:
    """The devices on which the plan has memory or a stream."""
    places = (getattr(step, "stream", step) for step in plan.steps)
    entries = (*plan.arguments, *plan.results, *plan.bindings, *places)
    return list(dict.fromkeys(device for entry in entries if (device := getattr(entry, "device", None))))


def _check_results(plan: Plan) -> None:
    returned = sorted(result.slot for result in plan.results if result.device is not None)
    if returned != sorted(step.slot for step in plan.steps if isinstance(step, Allocate)):
        raise Error(f"the plan of '{plan.name}' is not valid: it must return each allocation exactly once")


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _after_fork() -> None:
    for executor in _executors:
        executor._after_fork()


os.register_at_fork(after_in_child=_after_fork)
