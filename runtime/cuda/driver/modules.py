"""Chooses among a program's PTX modules for the GPU at hand."""

from __future__ import annotations

import re
from collections.abc import Sequence

from devir.runtime.cuda.driver.interface import Properties
from devir.runtime.errors import DeviceError, Error
from devir.runtime.plan import CudaCode


def architecture_of(ptx: str) -> int:
    """80 for sm_80, which is compute capability 8.0."""
    target = re.search(r"^\s*\.target sm_(\d+)", ptx, re.MULTILINE)
    if target is None:
        raise Error("this program's PTX names no architecture; compile it again")
    return int(target[1])


def choose_modules(code: CudaCode, names: Sequence[str], gpu: Properties) -> list[tuple[str, list[str]]]:
    """The modules to load, each with the kernels to take from it: the newest form that the GPU can run."""
    assert gpu.capability is not None
    own = 10 * gpu.capability[0] + gpu.capability[1]
    chosen: dict[str, list[str]] = {}
    modules = sorted(((architecture_of(ptx), ptx) for ptx in code.ptx), reverse=True)
    for name in names:
        forms = [(needed, ptx) for needed, ptx in modules if f".entry {name}(" in ptx]
        if not forms:
            raise Error(f"this program's code lacks the kernel {name}; compile it again")
        if (oldest := forms[-1][0]) > own:
            remedy = f"compile it with gpu_target='sm_{own}'" if own >= 75 else "devir needs sm_75 or later"
            raise DeviceError(
                f"this program was compiled for sm_{oldest} and later, but {gpu.name} is sm_{own}; {remedy}"
            )
        chosen.setdefault(next(ptx for needed, ptx in forms if needed <= own), []).append(name)
    return list(chosen.items())
