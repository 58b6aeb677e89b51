"""What a plan does at its example sizes, worked out without running it."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from devir.runtime.device import CPU, Device
from devir.runtime.execute.bindings import Bindings
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import (
    Allocate,
    Arena,
    Budget,
    Check,
    Copy,
    Examples,
    Launch,
    LibraryCall,
    Plan,
    Slot,
    Step,
    View,
)
from devir.runtime.plan.words import to_word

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
    entry: str = ""  # if there are several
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


def in_turn(usages: Sequence[Usage]) -> Usage:
    """Of calls that follow each other. They share the weights and the arena."""
    return replace(
        usages[0],
        ops=sum(each.ops for each in usages),
        kernels=sum(each.kernels for each in usages),
        scratch=max(each.scratch for each in usages),
        results=max(each.results for each in usages),
        in_use=tuple(nbytes for each in usages for nbytes in each.in_use),
    )


def example_words(plan: Plan, examples: Examples) -> array[int]:
    unchecked = replace(plan, bindings=tuple(each for each in plan.bindings if not isinstance(each, Check)))
    signatures = [
        (shape,)
        if argument.device
        else to_word(float(_SCALAR_EXAMPLE) if argument.dtype.is_float else _SCALAR_EXAMPLE)
        for argument, shape in zip(plan.arguments, examples.shapes, strict=True)
    ]
    return Bindings(unchecked, lambda binding: Storage(0, 0, CPU)).evaluate(signatures)


def is_skipped(step: Step, words: array[int]) -> bool:
    """Whether it is a GPU's kernel or a library's routine that has nothing to do at these sizes."""
    if isinstance(step, LibraryCall):
        return step.routine.mapped(words.__getitem__).is_empty
    return isinstance(step, Launch) and not step.device.is_cpu and words[step.geometry[0]] == 0


def _work_of(plan: Plan, words: array[int]) -> list[Copy | Launch | LibraryCall]:
    work = (step for step in plan.flat_steps() if isinstance(step, Copy | Launch | LibraryCall))
    return [step for step in work if not is_skipped(step, words)]


def _is_staging(step: object) -> bool:
    return isinstance(step, Copy) and step.source_device == step.target_device


def events_of(plan: Plan, examples: Examples, words: array[int]) -> list[Event]:
    """In the order in which the host starts them."""
    events = []
    # A product that is cut into pieces has several.
    writers: dict[Slot, list[Event]] = {}
    for argument, shape in zip(plan.arguments, examples.shapes, strict=True):
        if argument.device:
            result = f"{argument.dtype}{list(shape)}"
            events.append(Event("argument", str(argument.device), argument.name, result=result))
            writers[argument.slot] = events[-1:]
    for step in _work_of(plan, words):
        inputs = [event for slot in dict.fromkeys(step.reads) for event in writers.get(slot, ())]
        if _is_staging(step):
            writers |= dict.fromkeys(step.writes, inputs)
            continue
        came = step.provenance
        event = Event("kernel", "", "", came.module, came.source, came.result, came.ops, inputs)
        if isinstance(step, Copy):
            event.kind, event.name, event.nbytes = "copy", "copy", words[step.nbytes]
            event.origin, event.device = str(step.source_device), str(step.target_device)
            event.reason = _reason(came.reason, examples)
        else:
            event.name, event.device = step.kernel, str(step.device)
        events.append(event)
        for slot in step.writes:
            earlier = writers.get(slot, [])
            if not isinstance(
                step, LibraryCall
            ):  # Any other kernel that writes a buffer again updates it in place.
                event.inputs, earlier = event.inputs + earlier, []
            writers[slot] = [*earlier, event]
    for position, each in enumerate(plan.results):
        if each.device:
            result, inputs = f"{each.dtype}{[words[slot] for slot in each.shape]}", writers.get(each.slot, [])
            events.append(Event("result", str(each.device), str(position), result=result, inputs=inputs))
            for copy in inputs:
                if copy.reason == _STATED:
                    copy.reason = f"result {position} is returned on {each.device}"
    return events


def _reason(reason: str, examples: Examples) -> str:
    moves = [f"{name} is now {device}" for name, device in examples.devices.items() if name != str(device)]
    if not reason:
        return _STATED
    return reason + (f" (as compiled; {', '.join(moves)})" if moves else "")


def usage_of(
    plan: Plan,
    budgets: Mapping[Device, Budget],
    examples: Examples,
    words: array[int],
    weights: Mapping[Device, int],
    events: list[Event],
) -> dict[str, Usage]:
    usage = {}
    for device in sorted({CPU, *plan.devices(), *weights}, key=lambda device: (device.type, device.index)):
        kernels = [event for event in events if event.kind == "kernel" and event.device == str(device)]
        scratch, results = (
            sum(words[each.nbytes] for each in entries if isinstance(each, kind) and each.device == device)
            for kind, entries in ((Arena, plan.bindings), (Allocate, plan.steps))
        )
        held, budget = weights.get(device, 0), budgets.get(device)
        in_use = tuple(held + results + nbytes for nbytes in _live_bytes(plan, examples, words, device))
        ops = sum(len(kernel.ops) for kernel in kernels)
        usage[str(device)] = Usage(
            ops, len(kernels), held, scratch, results, budget.nbytes if budget else None, in_use
        )
    return usage


def _live_bytes(plan: Plan, examples: Examples, words: array[int], device: Device) -> list[int]:
    """How much of a device's scratch memory holds a value that is still needed, at each kernel and copy."""
    arenas = {each.slot for each in plan.bindings if isinstance(each, Arena) and each.device == device}
    views = {each.slot for each in plan.bindings if isinstance(each, View) and each.arena in arenas}
    first: dict[Slot, int] = {}
    last: dict[Slot, int] = {}
    work = _work_of(plan, words)
    for time, step in enumerate(work):
        for slot in views.intersection(step.writes + step.reads):
            first.setdefault(slot, time)
            last[slot] = time
    changes = [0] * (len(work) + 1)
    for slot, time in first.items():
        changes[time] += examples.view_bytes.get(slot, 0)
        changes[last[slot] + 1] -= examples.view_bytes.get(slot, 0)
    live = zip(work, itertools.accumulate(changes), strict=False)
    return [nbytes for step, nbytes in live if not _is_staging(step)]
