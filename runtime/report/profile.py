"""Measures one warm run of a program."""

from __future__ import annotations

import functools
import json
import os
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from devir.runtime.call.mutation import with_copies
from devir.runtime.cuda.emulator import traffic
from devir.runtime.device import Device
from devir.runtime.execute.backend import Action
from devir.runtime.execute.context import Runner
from devir.runtime.execute.executor import Executor
from devir.runtime.files import path_text, replacing
from devir.runtime.plan import Allocate, Arena, Copy, Launch, LibraryCall, Plan, Step
from devir.runtime.report.activity import is_skipped
from devir.runtime.report.trace import trace_of

_Timing = tuple[Step, float, dict[str, int]]


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    location: str
    seconds: float
    device: str
    start: float  # the seconds of all earlier steps
    # Only an emulated GPU counts these, and only for devir's own kernels.
    global_bytes: int | None = None  # that its threads read and wrote, as if there were no cache
    bank_conflicts: int | None = None  # the extra passes that its accesses to shared memory take


@dataclass(frozen=True)
class CopyTime:
    source: str
    target: str
    nbytes: int
    location: str
    seconds: float
    start: float


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelTime, ...]  # one for each launch, in order
    transfers: tuple[CopyTime, ...]  # one for each copy between devices, in order
    peak_bytes: dict[str, int]  # by device name: weights, state, arena and results, but not the arguments
    device_seconds: dict[str, float]  # by device name, in kernels and copies
    emulated: bool  # If so, the times of GPUs are those of their emulation.

    @property
    def seconds(self) -> float:
        return sum(self.device_seconds.values())

    @property
    def copies(self) -> int:
        return len(self.transfers)

    @property
    def bytes_copied(self) -> int:
        return sum(copy.nbytes for copy in self.transfers)

    @property
    def launches(self) -> int:
        return len(self.kernels)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for Perfetto. Steps are timed one at a time, so it shows them without overlap."""
        with replacing(path_text(path)) as stream:
            stream.write(json.dumps(trace_of(self)).encode())

    def __str__(self) -> str:
        peaks = ", ".join(f"{nbytes:,} bytes on {device}" for device, nbytes in self.peak_bytes.items())
        shares = ", ".join(f"{each * 1e3:.3f} on {device}" for device, each in self.device_seconds.items())
        lines = ["the GPUs are emulated: their times say nothing about real ones"] if self.emulated else []
        lines += [
            f"time: {self.seconds * 1e3:.3f} ms" + (f" ({shares})" if len(self.device_seconds) > 1 else ""),
            f"launches: {self.launches}",
            f"copies: {self.copies} ({self.bytes_copied:,} bytes)",
            f"peak memory: {peaks}",
        ]
        times: dict[tuple[str, str], list[float]] = {}
        for entry in self.kernels:
            name = entry.kernel if entry.device == "cpu" else f"{entry.kernel} on {entry.device}"
            times.setdefault((name, entry.location), []).append(entry.seconds)
        for copy in self.transfers:
            times.setdefault((f"copy {copy.source} to {copy.target}", copy.location), []).append(copy.seconds)
        width = max([len("kernel"), *(len(kernel) for kernel, _ in times)])
        if times:
            lines.append(f"\n{'ms':>9}  {'share':>5}  {'calls':>5}  {'kernel':<{width}}  location")
        for (kernel, location), each in sorted(times.items(), key=lambda item: -sum(item[1])):
            share = sum(each) / self.seconds if self.seconds else 0
            lines.append(
                f"{sum(each) * 1e3:9.3f}  {share:5.0%}  {len(each):5}  {kernel:<{width}}  {location}"
            )
        return "\n".join(lines)


def profile(executor: Executor, plan: Plan, values: Sequence[Any]) -> Profile:
    """Run twice, one step at a time: first to warm caches and map memory, then under the clock.

    The program's state and the arguments stay as they were.
    """
    with executor.states.borrowed() as restore, executor.borrowed_context() as context:
        runner = Runner(plan, context, executor.adapters[plan.name], one_by_one=True)
        runner.guarded()(with_copies(plan, values))
        (frame,) = runner.frames.values()
        timings: list[_Timing] = []
        sessions = context.owners([step for _, steps in frame.actions for step in steps])
        frame.actions = [
            (functools.partial(_timed, next(sessions), action, steps[0], timings) if steps else action, steps)
            for action, steps in frame.actions
        ]
        restore()
        runner.guarded()(with_copies(plan, values))
    is_emulated = any(session.is_emulated for session in context.sessions.values())
    return _summed_up(plan, frame.words, timings, executor.resident_bytes, is_emulated)


def _timed(session: Any, action: Action, step: Step, timings: list[_Timing]) -> int | None:
    with traffic.counting() as launches:
        failed, seconds = session.timed(action, step)
    timings.append((step, seconds, asdict(launches[0]) if launches else {}))
    return failed


def _summed_up(
    plan: Plan,
    words: array[int],
    timings: list[_Timing],
    resident: dict[Device, int],
    is_emulated: bool,
) -> Profile:
    peak_bytes = dict.fromkeys(["cpu", *map(str, plan.devices())], 0) | {
        str(at): n for at, n in resident.items()
    }
    for part in (*plan.bindings, *plan.steps):
        if isinstance(part, Arena | Allocate):
            peak_bytes[str(part.device)] += words[part.nbytes]
    kernels, transfers, device_seconds = [], [], dict.fromkeys(peak_bytes, 0.0)
    for step, seconds, counts in timings:
        start = sum(device_seconds.values())
        if isinstance(step, Copy):
            device = step.stream.device
            if step.source_device != step.target_device:
                ends = str(step.source_device), str(step.target_device)
                transfers.append(CopyTime(*ends, words[step.nbytes], step.location, seconds, start))
        elif isinstance(step, Launch | LibraryCall) and not is_skipped(step, words):
            device = step.device
            kernels.append(KernelTime(step.kernel, step.location, seconds, str(device), start, **counts))
        else:
            continue
        device_seconds[str(device)] += seconds
    return Profile(tuple(kernels), tuple(transfers), peak_bytes, device_seconds, is_emulated)
