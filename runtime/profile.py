"""Measures one warm run of a program."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devir.runtime import steps
from devir.runtime.executor import Executor, devices
from devir.runtime.plan import Allocate, Arena, Copy, CpuLaunch


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    location: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelTime, ...]  # one for each launch, in order
    copies: int  # between devices
    bytes_copied: int
    peak_bytes: dict[str, int]  # by device name: weights, arena and results, but not the arguments
    seconds: float  # in kernels and copies

    @property
    def launches(self) -> int:
        return len(self.kernels)

    def __str__(self) -> str:
        peaks = ", ".join(f"{nbytes:,} bytes on {device}" for device, nbytes in self.peak_bytes.items())
        lines = [
            f"time: {self.seconds * 1e3:.3f} ms",
            f"launches: {self.launches}",
            f"copies: {self.copies} ({self.bytes_copied:,} bytes)",
            f"peak memory: {peaks}",
        ]
        times: dict[tuple[str, str], list[float]] = {}
        for entry in self.kernels:
            times.setdefault((entry.kernel, entry.location), []).append(entry.seconds)
        width = max([len("kernel"), *(len(kernel) for kernel, _ in times)])
        if times:
            lines.append(f"\n{'ms':>9}  {'share':>5}  {'calls':>5}  {'kernel':<{width}}  location")
        for (kernel, location), each in sorted(times.items(), key=lambda item: -sum(item[1])):
            share = sum(each) / self.seconds if self.seconds else 0
            lines.append(
                f"{sum(each) * 1e3:9.3f}  {share:5.0%}  {len(each):5}  {kernel:<{width}}  {location}"
            )
        return "\n".join(lines)


def profile(executor: Executor, values: Sequence[Any]) -> Profile:
    """Run twice, one step at a time: first to warm caches and map memory, then under the clock."""
    lane = executor.new_lane(steps.one_by_one)
    lane.run(values)
    (frame,) = lane.frames.values()
    timings: list[tuple[Any, float]] = []

    def timed(action: steps.Action, step: Any) -> int | None:
        start = time.perf_counter()
        failed = action()
        timings.append((step, time.perf_counter() - start))
        return failed

    frame.actions = [(functools.partial(timed, action, *group), group) for action, group in frame.actions]
    lane.run(values)

    plan, words = executor.plan, frame.words
    peak_bytes = dict.fromkeys(["cpu", *map(str, devices(plan))], 0)
    for device, nbytes in executor.weights.nbytes.items():
        peak_bytes[str(device)] += nbytes
    for entry in (*plan.bindings, *plan.steps):
        if isinstance(entry, Arena | Allocate):
            peak_bytes[str(entry.device)] += words[entry.nbytes]
    copies = [
        step for step in plan.steps if isinstance(step, Copy) and step.source_device != step.target_device
    ]
    return Profile(
        kernels=tuple(
            KernelTime(step.kernel, step.location, seconds)
            for step, seconds in timings
            if isinstance(step, CpuLaunch)
        ),
        copies=len(copies),
        bytes_copied=sum(words[copy.nbytes] for copy in copies),
        peak_bytes=peak_bytes,
        seconds=sum(seconds for _, seconds in timings),
    )
