"""How many threads a program uses."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from devir.runtime.errors import ArgumentError

MAX_THREADS = 1024


def thread_count(threads: Any) -> int:
    """`threads` checked or, for None, as many as the affinity, the cgroups and OMP_NUM_THREADS allow."""
    if threads is None:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS, *cgroup_limits(), *_openmp_limit())
    if (
        isinstance(threads, bool)
        or not isinstance(threads, numbers.Integral)
        or not 1 <= int(threads) <= MAX_THREADS
    ):
        raise ArgumentError(
            f"threads={threads!r} is not valid; use None or an integer from 1 to {MAX_THREADS}"
        )
    return int(threads)


def _openmp_limit() -> Iterator[int]:
    """Launchers such as torchrun share out the cores with it. As in OpenMP, a bad value is ignored."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    with contextlib.suppress(ValueError):
        if int(outermost) > 0:
            yield int(outermost)


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quotas, in cores rounded up, of this process's cgroups and of their ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            # A group without a limit has no such file, or the quota "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((root / mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
