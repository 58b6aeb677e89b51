"""What one call at a time may use: an arena on each device, a session with each device type, and frames."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from devir.runtime.call import arguments
from devir.runtime.device import Device, DeviceType
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError
from devir.runtime.execute.backend import Action, Batch, Run, Session
from devir.runtime.execute.installation import Installation
from devir.runtime.execute.weights import padded
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.libraries import result_adapter, result_maker
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import FAULT_SLOT, Allocate, Arena, CheckFaults, Plan, Record, Slot, Step, Wait
from devir.runtime.plan.words import from_word

MAX_FRAMES = 256


@dataclass(slots=True)
class Frame:
    """All that follows from one set of argument signatures."""

    words: array[int]
    tensors: list[tuple[Slot, Maker]]
    scalars: list[tuple[int, Slot, DType]]  # with their positions among the results
    actions: list[tuple[Action, Sequence[Any]]]


class CallContext:
    """All the entries of a program run in it, so that they share its arenas."""

    def __init__(self, installation: Installation, threads: int) -> None:
        self.installation = installation
        self.sessions = {
            kind: kind.backend.session(installation.executable, kernels, threads)
            for kind, kernels in installation.kernels.items()
        }
        self.frames: dict[str, dict[tuple[Signature, ...], Frame]] = {}  # by entry
        self._memory: dict[Device, Storage] = {}
        self._captured_calls = 0  # when an arena last grew
        self._replayed: list[Storage] = []  # outgrown arenas that the caller's graphs still use

    def place_arenas(self, arenas: Sequence[Arena], words: array[int]) -> None:
        """Those of one device lie side by side in one block, which grows as needed."""
        ends: dict[Device, int] = {}
        for arena in arenas:
            if words[arena.nbytes] < 0:
                raise ArgumentError("these arguments give a tensor a negative size; pass sizes of 0 or more")
            ends[arena.device] = padded(ends.get(arena.device, 0)) + words[arena.nbytes]
        addresses = {device: self._reserve(device, nbytes) for device, nbytes in ends.items()}
        for arena in arenas:
            words[arena.slot] = addresses[arena.device]
            addresses[arena.device] += padded(words[arena.nbytes])

    def _reserve(self, device: Device, nbytes: int) -> int:
        if device not in self._memory or self._memory[device].nbytes < nbytes:
            for frames in self.frames.values():
                frames.clear()  # They point into the old block, which is freed first to lower the peak.
            captured_calls = sum(session.captured_calls for session in self.sessions.values())
            if captured_calls > self._captured_calls:
                self._replayed += self._memory.values()
                self._captured_calls = captured_calls
            self._memory.pop(device, None)
            if not device.is_cpu:
                self.installation.recycler.clear()  # Spare results are worth less than an arena that fits.
            allocator = self.installation.host_allocator if device.is_cpu else None
            self._memory[device] = Storage.allocate(nbytes, device, allocator)
        return self._memory[device].address

    def owners(self, steps: Sequence[Step]) -> Iterator[Session | None]:
        """The session that runs each step, or None for one that concerns them all."""
        recorded: dict[int, DeviceType] = {}
        for step in steps:
            kind = getattr(getattr(step, "stream", step), "device", Device()).type
            if isinstance(step, Record):
                recorded[step.event] = kind
            elif isinstance(step, Wait):
                kind = recorded.get(step.event, kind)
            yield None if isinstance(step, CheckFaults) else self.sessions[kind]


class Runner:
    """Runs one entry in a context. With `one_by_one`, for one set of sizes, each step is an action."""

    def __init__(self, plan: Plan, context: CallContext, adapter: Adapter, one_by_one: bool = False) -> None:
        self.frames = {} if one_by_one else context.frames.setdefault(plan.name, {})
        self._plan, self._context = plan, context
        self._adapter = adapter  # of the results when no argument is a tensor
        self._readers = [arguments.Readers(argument) for argument in plan.arguments]
        self._argument_slots = [argument.slot for argument in plan.arguments]
        # Results are allocated before the first step, so an Allocate splits no batch.
        self._nbytes = {step.slot: step.nbytes for step in plan.steps if isinstance(step, Allocate)}
        steps = [
            each
            for each in (plan.flat_steps() if one_by_one else plan.steps)
            if not isinstance(each, Allocate)
        ]
        self._batches: list[Batch] = []
        for session, pairs in itertools.groupby(
            zip(context.owners(steps), steps, strict=True), lambda pair: pair[0]
        ):
            run = [step for _, step in pairs]
            if session is None:
                check = functools.partial(_check_faults, list(context.sessions.values()))
                self._batches.append(Batch((), lambda words, check=check: check))  # type: ignore[misc]
            else:
                for part in [[step] for step in run] if one_by_one else [run]:
                    self._batches += session.prepare(plan, part)

    def guarded(self) -> Run:
        """`run`, with what each device type needs around it."""
        run: Run = self.run
        for session in self._context.sessions.values():
            run = session.wrap(self._plan, run)
        return run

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

        for action, steps in frame.actions:
            if failed := action():
                raise steps[failed - 1].error(words[FAULT_SLOT])
        for position, slot, dtype in frame.scalars:
            outputs.insert(position, from_word(words[slot], dtype))
        return outputs

    def _new_frame(self, key: tuple[Signature, ...]) -> Frame:
        plan, context = self._plan, self._context
        for argument, signature in zip(plan.arguments, key, strict=True):
            arguments.check(argument, signature)
        bindings = context.installation.bindings[plan.name]
        words, adapter = bindings.evaluate(key), result_adapter(key, self._adapter)
        frame = Frame(words, [], [], [])
        for position, result in enumerate(plan.results):
            if result.device is None:
                frame.scalars.append((position, result.slot, result.dtype))
                continue
            shape = tuple(words[slot] for slot in result.shape)
            wanted = Allocation(result.dtype, shape, result.device, words[self._nbytes[result.slot]])
            make = context.sessions[result.device.type].maker(adapter, wanted)
            frame.tensors.append(
                (result.slot, make or result_maker(adapter, wanted, context.installation.recycler))
            )
        context.place_arenas(bindings.arenas, words)
        bindings.place_views(words)
        frame.actions = [(batch.bind(words), batch.steps) for batch in self._batches]
        for session in context.sessions.values():
            before, after = session.brackets(plan, key, adapter)
            frame.actions = [
                *((each, ()) for each in before),
                *frame.actions,
                *((each, ()) for each in after),
            ]
        if len(self.frames) >= MAX_FRAMES:
            del self.frames[next(iter(self.frames))]
        self.frames[key] = frame
        return frame


def _check_faults(sessions: Sequence[Session]) -> None:
    for session in sessions:
        session.check_faults()
