"""Measures the figures of placement's cost model, by timing small programs."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from devir.compiler import compile
from devir.dialect.builders.array import Array
from devir.dialect.builders.builder import Builder
from devir.lowering.placement.solver.cost_model import CostModel, calibration_path
from devir.runtime.cuda import machines
from devir.runtime.device import CPU, Device, DeviceType
from devir.runtime.errors import ArgumentError, DeviceError
from devir.runtime.files import replacing
from devir.runtime.tensor import tensor

# Sides of square matrices: one that costs only latency, and those that keep a CPU and a GPU busy.
_TINY, _CPU_SIDE, _GPU_SIDE = 4, 1024, 4096
# A matrix that is streamed has sides this much longer, to leave the caches behind.
_STREAMED = 4
_CHAIN = 256
# A program is called at least so often, and for so long.
_CALLS, _SECONDS = 5, 0.2


def calibrate() -> tuple[dict[str, dict[str, float]], Path]:
    """Measure the CPU and each real GPU, and store the figures over those that they had."""
    if (path := calibration_path()) is None:
        raise ArgumentError("there is no home folder to keep the figures in; set DEVIR_CACHE_DIR")
    try:
        driver = machines.machine().driver
        count = 0 if driver.is_emulated else driver.count
    except DeviceError:
        count = 0
    gpus = [Device(DeviceType.CUDA, ordinal) for ordinal in range(count)]
    measured = {"cpu": measure(CPU, next(iter(gpus), None))} | {str(gpu): measure(gpu, CPU) for gpu in gpus}
    try:
        CostModel.load(str(path))
        stored = json.loads(path.read_bytes())
    except ArgumentError:  # There is none, or it is damaged.
        stored = {}
    stored |= {device: stored.get(device, {}) | figures for device, figures in measured.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(str(path)) as stream:
        stream.write(json.dumps(stored, indent=2).encode())
    return measured, path


def measure(device: Device, peer: Device | None, side: int | None = None) -> dict[str, float]:
    """Fields of `Figures`. Those of copies are for copies from `peer`, and missing if there is none."""
    side = side or (_CPU_SIDE if device.is_cpu else _GPU_SIDE)
    long = _STREAMED * min(side, 2 * _CPU_SIDE)
    nbytes = 4 * long * long

    def chain(x: Array) -> Array:
        y = x
        for _ in range(_CHAIN + 1):
            y = y @ x
        return y

    call = _seconds(lambda x: x @ x, _TINY, device, device)
    figures = {
        "launch_seconds": max(_seconds(chain, _TINY, device, device) - call, 0) / _CHAIN,
        "operations_per_second": 2 * side**3 / _seconds(lambda x: x @ x, side, device, device),
        "memory_bytes_per_second": 2 * nbytes / _seconds(lambda x: -x, long, device, device),
    }
    if peer is not None:
        figures["copy_seconds"] = max(_seconds(lambda x: x @ x, _TINY, peer, device) - call, 0)
        figures["copy_bytes_per_second"] = nbytes / _seconds(lambda x: x.to(device), long, peer, device)
    return figures


def _seconds(compute: Callable[[Array], Array], side: int, source: Device, device: Device) -> float:
    """The least time of a call. One on devir's own tensors returns only when the GPU has finished."""
    builder = Builder()
    x = builder.input("x", (side, side), device=source)
    with builder.on(device):
        program = compile(builder.finish(compute(x)))
    value = tensor(np.full((side, side), 1 / side, np.float32), source)
    program(value)
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        program(value)
        times.append(time.perf_counter() - start)
    return min(times)
