"""The CPU that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from devir.dialect.mlir import func, ir
from devir.runtime.cpu.features import ARCHITECTURE, host_features
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError

# The function attribute that names a target other than this machine.
ATTRIBUTE = "devir.cpu"


@dataclass(frozen=True)
class Target:
    """An instruction-set level, rather than one model of CPU, so that saved programs travel."""

    level: str
    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    # A core's second-level cache and the last-level one, as is usual for the level.
    private_cache_bytes: int = 1 << 20
    shared_cache_bytes: int = 32 << 20
    # The dot-product instructions that it has beyond its level.
    extensions: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "+".join((self.level, *self.extensions))

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    def lanes(self, dtype: DType = DType.float32) -> int:
        return self.vector_bytes // max(dtype.compute.itemsize, 4)


_V2 = ("sse4.2", "popcnt", "ssse3", "cx16")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# The best comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, vector_bytes=64, registers=32),
        Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, private_cache_bytes=512 << 10),
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, private_cache_bytes=256 << 10),
        Target("armv8-a", "aarch64", "generic", (), vector_bytes=16, registers=32),
    )
}
# What may be added to each level, as in "x86-64-v3+avxvnni".
EXTENSIONS = {
    "x86-64-v4": ("avx512vnni", "avx512bf16", "amx-int8", "amx-bf16"),
    "x86-64-v3": ("avxvnni",),
    "armv8-a": ("dotprod", "bf16"),
}


@functools.cache
def host_target() -> Target:
    """This machine's level, with this machine's extensions and caches."""
    for level in TARGETS.values():
        if level.architecture == ARCHITECTURE and host_features().issuperset(level.features):
            private = _cache_bytes(2) or level.private_cache_bytes
            return replace(
                level,
                extensions=tuple(each for each in EXTENSIONS.get(level.name, ()) if each in host_features()),
                private_cache_bytes=private,
                shared_cache_bytes=_cache_bytes(3) or level.shared_cache_bytes,
            )
    raise DeviceError(f"this CPU is not supported; devir needs one of {', '.join(TARGETS)}")


def named_target(name: str) -> Target:
    level, *added = name.split("+") if isinstance(name, str) else [""]
    if level not in TARGETS:
        raise ArgumentError(f"unknown CPU target {name!r}; use one of {', '.join(TARGETS)}")
    possible = EXTENSIONS.get(level, ())
    if not set(added).issubset(possible):
        raise ArgumentError(
            f"unknown CPU target {name!r}; the most that {level} takes is {'+'.join((level, *possible))}"
        )
    return replace(TARGETS[level], extensions=tuple(each for each in possible if each in added))


def target_of(function: func.FuncOp) -> Target:
    stated = function.attributes.get(ATTRIBUTE)
    return host_target() if stated is None else named_target(str(stated).strip('"'))


def set_target(function: func.FuncOp, target: Target) -> None:
    # Lowered kernels stay right on any level that has their dot products, and keep their vectors' width.
    function.attributes[ATTRIBUTE] = ir.StringAttr.get(target.name)


def _cache_bytes(index: int) -> int | None:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().strip()
        return int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    except (OSError, ValueError, LookupError):
        return None
