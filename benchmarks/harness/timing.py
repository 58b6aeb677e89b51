"""One engine's turn at the clock."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Quicker calls are timed in batches this long, so that reading the clock does not count.
_BATCH_SECONDS = 2e-4


class Turn(NamedTuple):
    median: float
    mean: float


def time_calls(
    call: Callable[[], Any], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Turn:
    """Seconds per call, after a quarter as long again to wake the threads and refill the caches."""

    def sample(batch: int, duration: float) -> list[float]:
        times, deadline = [], clock() + duration
        while not times or clock() < deadline:
            start = clock()
            for _ in range(batch):
                call()
            times.append((clock() - start) / batch)
        return times

    gc.disable()
    try:
        estimate = statistics.median(sample(1, seconds / 4))
        times = sample(max(1, int(_BATCH_SECONDS / estimate)), seconds)
    finally:
        gc.enable()
    return Turn(statistics.median(times), statistics.fmean(times))
