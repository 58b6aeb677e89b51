"""Brings a program's CPU code into this process."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from devir.runtime.cpu import linker
from devir.runtime.errors import DeviceError
from devir.runtime.plan import CpuCode

_MACHINE = os.uname().machine
# Where Linux's name for an instruction set is not LLVM's.
_LLVM_NAMES = {"sse4_2": "sse4.2", "bmi1": "bmi", "abm": "lzcnt"}


def check_target(code: CpuCode) -> None:
    """Raise unless this CPU can run `code`."""
    if code.triple.partition("-")[0] != _MACHINE:
        raise DeviceError(
            f"this program's code is for {code.triple}, but this machine is {_MACHINE}; compile it here"
        )
    if _listed_features().issuperset(code.features):
        return
    from devir.runtime.cpu import jit  # It asks the CPU itself, so it has the last word.

    if missing := sorted(set(code.features) - jit.host_features()):
        raise DeviceError(
            f"this program's code needs {', '.join(missing)}, which this CPU lacks; "
            "compile it here, or for a lower target"
        )


@functools.cache
def _listed_features() -> frozenset[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        flags = next((line for line in lines if line.startswith("flags")), "")
        return frozenset(_LLVM_NAMES.get(flag, flag) for flag in flags.split())
    return frozenset()


def link(objects: Iterable[bytes], symbols: Iterable[str]) -> Any:
    """A library in which `library[symbol]` is an address. Its code is unloaded when it is dropped."""
    if _MACHINE == "x86_64":
        return linker.link(objects, symbols)
    from devir.runtime.cpu import jit

    return jit.link(objects, symbols)
