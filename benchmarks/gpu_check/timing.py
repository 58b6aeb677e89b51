"""Times on a real GPU: devir's, its peers', and that of a plain copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from cases import Case

ROUNDS, ROUND_SECONDS, COPY_BYTES = 5, 0.1, 256 << 20
# How many times as fast as torch.compile a whole model should be.
TARGET_AT_BATCH_1, TARGET_AT_LARGE_BATCHES = 1.5, 0.9


def seconds_per_call(call: Callable[[], object]) -> float:
    """The median over rounds of calls back to back, up to the end of the GPU's work."""
    import cupy

    def mean(count: int) -> float:
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        cupy.cuda.runtime.deviceSynchronize()
        return (time.perf_counter() - start) / count

    mean(5)  # It compiles and captures.
    count = max(1, round(ROUND_SECONDS / mean(5)))
    return statistics.median(mean(count) for _ in range(ROUNDS))


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    import cupy

    runtime, (source, target) = cupy.cuda.runtime, (cupy.empty((COPY_BYTES,), np.uint8) for _ in range(2))
    arguments = target.data.ptr, source.data.ptr, COPY_BYTES, runtime.memcpyDeviceToDevice, 0
    return 2 * COPY_BYTES / seconds_per_call(lambda: runtime.memcpyAsync(*arguments))


def peers(case: Case, inputs: Sequence[np.ndarray]) -> dict[str, float | str]:
    """The seconds of each peer, or why it failed."""
    if case.device_map or not torch.cuda.is_available():
        return {}
    # Its graphs copy their inputs, which would be unfair to it where memory is the limit.
    mode = "default" if case.is_memory_bound else "reduce-overhead"
    tensors, found = [torch.from_numpy(each).cuda() for each in inputs], {}
    for peer, prepare in (
        ("eager", lambda model: model),
        ("torch.compile", lambda model: torch.compile(model, mode=mode)),
    ):
        try:
            torch.compiler.reset()
            model = prepare(case.build().cuda())
            with torch.no_grad():
                found[peer] = seconds_per_call(lambda model=model: model(*tensors))
        except Exception as error:  # A peer may need a compiler that this machine lacks.
            reason = str(error).partition("\n")[0]
            found[peer] = f"failed ({type(error).__name__}: {reason})"
    return found


def against_target(seconds: float, peer_seconds: float, size: int) -> str:
    speed, target = peer_seconds / seconds, TARGET_AT_BATCH_1 if size == 1 else TARGET_AT_LARGE_BATCHES
    verdict = "meets" if speed >= target else "MISSES"
    return f"{speed:.2f} times as fast as torch.compile, which {verdict} the target of {target}"
