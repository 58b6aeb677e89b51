"""Measures one warm run of a program."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from devir.runtime.call.mutation import with_copies
from devir.runtime.device import CPU
from devir.runtime.execute import steps
from devir.runtime.execute.executor import Executor, devices
from devir.runtime.files import path_text, replacing
from devir.runtime.plan import Allocate, Arena, Copy, CpuLaunch, CudaLaunch, Gemm, Stream
from devir.runtime.report.trace import trace_of


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    location: str
    seconds: float
    device: str
    start: float  # the seconds of all earlier steps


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


def profile(executor: Executor, values: Sequence[Any]) -> Profile:
    """Run twice, one step at a time: first to warm caches and map memory, then under the clock.

    The program's state and the arguments stay as they were.
    """
    with executor.states.borrowed() as restore:

        def fresh_values() -> list[Any]:
            restore()
            return with_copies(executor.plan, values)

        return _measure(executor, fresh_values)


def _measure(executor: Executor, fresh_values: Callable[[], Sequence[Any]]) -> Profile:
    if any(not device.is_cpu for device in devices(executor.plan)):
        executor.idle.clear()  # A GPU may have no room for a second arena.
    lane = executor.new_lane(one_by_one=True)
    lane.run(fresh_values())
    (frame,) = lane.frames.values()
    timings: list[tuple[Any, float]] = []

    def timed(action: steps.Action, step: Any) -> int | None:
        failed, seconds = lane.timed(action, step)
        timings.append((step, seconds))
        return failed

    frame.actions = [
        (functools.partial(timed, action, *group) if group else action, group)
        for action, group in frame.actions
    ]
    try:
        lane.run(fresh_values())
    finally:
        frame.actions = []  # They refer to the lane, whose memory would wait for the garbage collector.

    plan, words = executor.plan, frame.words
    peak_bytes = dict.fromkeys(["cpu", *map(str, devices(plan))], 0)
    for device, nbytes in executor.resident_bytes.items():
        peak_bytes[str(device)] += nbytes
    for entry in (*plan.bindings, *plan.steps):
        if isinstance(entry, Arena | Allocate):
            peak_bytes[str(entry.device)] += words[entry.nbytes]
    kernels, transfers, device_seconds = [], [], dict.fromkeys(peak_bytes, 0.0)
    for step, seconds in timings:
        start = sum(device_seconds.values())
        if isinstance(step, Copy):
            device = Stream.of_copy(step.source_device, step.target_device).device
            if step.source_device != step.target_device:
                ends = str(step.source_device), str(step.target_device)
                transfers.append(CopyTime(*ends, words[step.nbytes], step.location, seconds, start))
        elif isinstance(step, CpuLaunch | CudaLaunch | Gemm):
            device = CPU if isinstance(step, CpuLaunch) else step.device
            name = "cublas_gemm" if isinstance(step, Gemm) else step.kernel
            kernels.append(KernelTime(name, step.location, seconds, str(device), start))
        else:
            continue
        device_seconds[str(device)] += seconds
    return Profile(tuple(kernels), tuple(transfers), peak_bytes, device_seconds, lane.is_emulated)
