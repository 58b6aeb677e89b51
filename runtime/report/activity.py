"""What a plan does at its example sizes, worked out without running it."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from devir.runtime.device import CPU, Device
from devir.runtime.execute.bindings import Bindings
from devir.runtime.execute.executor import devices
from devir.runtime.execute.words import to_word
from devir.runtime.plan import (
    Allocate,
    Arena,
    Check,
    Copy,
    Executable,
    Gemm,
    Notes,
    Plan,
    Slot,
    State,
    StepNote,
    View,
    Weight,
)

# For a scalar argument, which may be a size. The compiler's heuristics take the same.
_SCALAR_EXAMPLE = 64
_STATED = "the program asks for it"


@dataclass(eq=False)
class Event:
    """An argument, a kernel, a copy between devices or a result. A copy's device is its destination."""

    kind: str
    device: str
    name: str
    module: str = ""
    source: str = ""
    result: str = ""
    ops: tuple[str, ...] = ()
    inputs: list[Event] = field(default_factory=list, repr=False)
    # Of a copy.
    origin: str = ""
    nbytes: int = 0
    reason: str = ""


@dataclass(frozen=True)
class Usage:
    """One device's share. The amounts are bytes; `in_use` has one for each kernel and copy, in order."""

    ops: int
    kernels: int
    weights: int
    scratch: int
    results: int
    budget: int | None
    in_use: tuple[int, ...] = field(repr=False)

    @property
    def peak_bytes(self) -> int:
        return self.weights + self.scratch + self.results


def example_words(plan: Plan, notes: Notes) -> array[int]:
    sizes = tuple(binding for binding in plan.bindings if not isinstance(binding, Check | State | Weight))
    signatures = [
        (shape,)
        if argument.device
        else to_word(float(_SCALAR_EXAMPLE) if argument.dtype.is_float else _SCALAR_EXAMPLE)
        for argument, shape in zip(plan.arguments, notes.shapes, strict=True)
    ]
    return Bindings(replace(plan, bindings=sizes), {}).evaluate(signatures)


def _is_staging(step: object) -> bool:
    return isinstance(step, Copy) and step.source_device == step.target_device


def events_of(plan: Plan, notes: Notes, words: array[int]) -> list[Event]:
    """In the order in which the host starts them."""
    events = []
    # A product that is cut into pieces has several.
    writers: dict[Slot, list[Event]] = {}
    for argument, shape in zip(plan.arguments, notes.shapes, strict=True):
        if argument.device:
            result = f"{argument.dtype}{list(shape)}"
            events.append(Event("argument", str(argument.device), argument.name, result=result))
            writers[argument.slot] = events[-1:]
    for position, note in notes.steps.items():
        step = plan.steps[position]
        inputs = [event for slot in dict.fromkeys(note.reads) for event in writers.get(slot, ())]
        if _is_staging(step):
            writers[note.writes] = inputs
            continue
        event = Event("kernel", "", "", note.module, note.source, note.result, note.ops, inputs)
        if isinstance(step, Copy):
            event.kind, event.name, event.nbytes = "copy", "copy", words[step.nbytes]
            event.origin, event.device = str(step.source_device), str(step.target_device)
            event.reason = _reason(note, notes)
        else:
            event.name = getattr(step, "kernel", "cublas_gemm")
            event.device = str(getattr(step, "device", CPU))
        events.append(event)
        earlier = writers.setdefault(note.writes, [])
        if not isinstance(step, Gemm):  # Any other kernel that writes a buffer again updates it in place.
            event.inputs += earlier
            earlier = writers[note.writes] = []
        earlier.append(event)
    for position, each in enumerate(plan.results):
        if each.device:
            result, inputs = f"{each.dtype}{[words[slot] for slot in each.shape]}", writers.get(each.slot, [])
            events.append(Event("result", str(each.device), str(position), result=result, inputs=inputs))
            for copy in inputs:
                if copy.reason == _STATED:
                    copy.reason = f"result {position} is returned on {each.device}"
    return events


def _reason(note: StepNote, notes: Notes) -> str:
    moves = [f"{name} is now {device}" for name, device in notes.devices.items() if name != str(device)]
    if not note.reason:
        return _STATED
    return note.reason + (f" (as compiled; {', '.join(moves)})" if moves else "")


def usage_of(
    executable: Executable,
    notes: Notes,
    words: array[int],
    weights: Mapping[Device, int],
    events: list[Event],
) -> dict[str, Usage]:
    plan, usage = executable.plan, {}
    for device in sorted({CPU, *devices(plan)}, key=lambda device: (device.type, device.index)):
        kernels = [event for event in events if event.kind == "kernel" and event.device == str(device)]
        scratch, results = (
            sum(words[each.nbytes] for each in entries if isinstance(each, kind) and each.device == device)
            for kind, entries in ((Arena, plan.bindings), (Allocate, plan.steps))
        )
        held, budget = weights.get(device, 0), executable.budgets.get(device)
        in_use = tuple(held + results + nbytes for nbytes in _live_bytes(plan, notes, device))
        ops = sum(len(kernel.ops) for kernel in kernels)
        usage[str(device)] = Usage(
            ops, len(kernels), held, scratch, results, budget.nbytes if budget else None, in_use
        )
    return usage


def _live_bytes(plan: Plan, notes: Notes, device: Device) -> list[int]:
    """How much of a device's scratch memory holds a value that is still needed, at each kernel and copy."""
    arenas = {each.slot for each in plan.bindings if isinstance(each, Arena) and each.device == device}
    views = {each.slot for each in plan.bindings if isinstance(each, View) and each.arena in arenas}
    first: dict[Slot, int] = {}
    last: dict[Slot, int] = {}
    for time, note in enumerate(notes.steps.values()):
        for slot in views.intersection((note.writes, *note.reads)):
            first.setdefault(slot, time)
            last[slot] = time
    changes = [0] * (len(notes.steps) + 1)
    for slot, time in first.items():
        changes[time] += notes.views.get(slot, 0)
        changes[last[slot] + 1] -= notes.views.get(slot, 0)
    live = zip(notes.steps, itertools.accumulate(changes), strict=False)
    return [nbytes for position, nbytes in live if not _is_staging(plan.steps[position])]
