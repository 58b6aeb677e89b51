"""The instruction sets of this CPU, under LLVM's names.

The CPU itself is asked, since /proc/cpuinfo describes the wrong one under Valgrind or an emulator.
"""

from __future__ import annotations

import ctypes
import functools
import os
from typing import NamedTuple

from devir.runtime.cpu.linker import CodePages
from devir.runtime.errors import DeviceError
from devir.runtime.plan import CpuCode

ARCHITECTURE = os.uname().machine

# void cpuid(uint32_t leaf, uint32_t registers[4], uint32_t subleaf)
_CPUID = bytes.fromhex(
    "53 89f8 89d1 0fa2"  # push rbx; mov eax, edi; mov ecx, edx; cpuid
    "8906 895e04 894e08 89560c"  # store eax, ebx, ecx and edx at rsi
    "5b c3"  # pop rbx; ret
)
# uint32_t saved_registers(void)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_EAX, _EBX, _ECX, _EDX = range(4)
_BASIC, _STRUCTURED, _EXTENDED = 1, 7, 0x8000_0001
# The registers that the operating system must save, as bits of XCR0.
_YMM, _ZMM, _TILES = 0x06, 0xE6, 0x60000
# Linux saves AMX's tiles only for a process that has asked, with these arguments to `syscall`.
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class _Flag(NamedTuple):
    leaf: int
    register: int
    bit: int
    registers: int = 0
    subleaf: int = 0


_OSXSAVE = _Flag(_BASIC, _ECX, 27)
_FLAGS = {
    "ssse3": _Flag(_BASIC, _ECX, 9),
    "fma": _Flag(_BASIC, _ECX, 12, _YMM),
    "cx16": _Flag(_BASIC, _ECX, 13),
    "sse4.2": _Flag(_BASIC, _ECX, 20),
    "movbe": _Flag(_BASIC, _ECX, 22),
    "popcnt": _Flag(_BASIC, _ECX, 23),
    "f16c": _Flag(_BASIC, _ECX, 29, _YMM),
    "bmi": _Flag(_STRUCTURED, _EBX, 3),
    "avx2": _Flag(_STRUCTURED, _EBX, 5, _YMM),
    "bmi2": _Flag(_STRUCTURED, _EBX, 8),
    "avx512f": _Flag(_STRUCTURED, _EBX, 16, _ZMM),
    "avx512dq": _Flag(_STRUCTURED, _EBX, 17, _ZMM),
    "avx512cd": _Flag(_STRUCTURED, _EBX, 28, _ZMM),
    "avx512bw": _Flag(_STRUCTURED, _EBX, 30, _ZMM),
    "avx512vl": _Flag(_STRUCTURED, _EBX, 31, _ZMM),
    "lzcnt": _Flag(_EXTENDED, _ECX, 5),
    "avx512vnni": _Flag(_STRUCTURED, _ECX, 11, _ZMM),
    "avxvnni": _Flag(_STRUCTURED, _EAX, 4, _YMM, subleaf=1),
    "avx512bf16": _Flag(_STRUCTURED, _EAX, 5, _ZMM, subleaf=1),
    "amx-bf16": _Flag(_STRUCTURED, _EDX, 22, _TILES),
    "amx-int8": _Flag(_STRUCTURED, _EDX, 25, _TILES),
}
# On Arm the kernel answers, with a bit of AT_HWCAP or AT_HWCAP2.
_ARM_FLAGS = {"dotprod": (16, 20), "bf16": (26, 14)}
# The features that are part of no level.
DOT_PRODUCTS = ("avx512vnni", "avxvnni", "avx512bf16", "amx-int8", "amx-bf16", *_ARM_FLAGS)


@functools.cache
def host_features() -> frozenset[str]:
    """Among those that a target may need."""
    if ARCHITECTURE == "aarch64":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return frozenset(name for name, (word, bit) in _ARM_FLAGS.items() if getauxval(word) >> bit & 1)
    if ARCHITECTURE != "x86_64":
        return frozenset()
    pages = CodePages(len(_CPUID + _XGETBV))
    pages.write(0, _CPUID + _XGETBV)
    pages.seal()
    cpuid = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint32)(pages.address)
    saved_registers = ctypes.CFUNCTYPE(ctypes.c_uint32)(pages.address + len(_CPUID))

    @functools.cache
    def answer(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        cpuid(leaf, registers, subleaf)
        return list(registers)

    def is_set(flag: _Flag) -> bool:
        last_leaf = answer(flag.leaf & 0x8000_0000)[_EAX]
        return flag.leaf <= last_leaf and bool(answer(flag.leaf, flag.subleaf)[flag.register] >> flag.bit & 1)

    saved = saved_registers() if is_set(_OSXSAVE) else 0
    if saved & _TILES and ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) != 0:
        saved &= ~_TILES
    return frozenset(name for name, flag in _FLAGS.items() if is_set(flag) and not flag.registers & ~saved)


def check_target(code: CpuCode) -> None:
    """Raise unless this CPU can run `code`."""
    if code.triple.partition("-")[0] != ARCHITECTURE:
        raise DeviceError(
            f"this program's code is for {code.triple}, but this machine is {ARCHITECTURE}; compile it here"
        )
    if missing := sorted(set(code.features) - host_features()):
        raise DeviceError(
            f"this program's code needs {', '.join(missing)}, which this CPU lacks; "
            "compile it here, or for a lower target"
        )
