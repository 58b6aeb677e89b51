"""The machine: what it is, whether it is idle, and a way to keep it busy."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from devir.lowering.backends.cpu.target import host_target

# In cores. The kernel counts in hundredths of a second, so a short look is coarse.
IDLE_LIMIT = 0.25
# It ends by itself if its parent is killed.
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(9999))"


def describe(threads: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu = f"{next(names, platform.machine())} ({llvm.get_host_cpu_name()}, {host_target().name})"
    return f"{cpu}, {threads} threads on {len(os.sched_getaffinity(0))} cores"


def has_bfloat16() -> bool:
    return any("bf16" in extension for extension in host_target().extensions)


def load(seconds: float = 0.15) -> float:
    """How many of this process's cores are at work while it sleeps."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}

    def ticks() -> int:
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        # user, nice, system, irq, softirq and steal
        return sum(int(row[column]) for row in rows if row[0] in cores for column in (1, 2, 3, 6, 7, 8))

    before = ticks()
    time.sleep(seconds)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE)
            )
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {core})
            spinner.stdout.readline()
        yield
