"""The ELF relocations that LLVM emits for position-independent code in the small code model."""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Refers(enum.Enum):
    """What a relocation points to."""

    SYMBOL = enum.auto()
    CALLEE = enum.auto()  # the symbol, or its stub if it is outside the library and so may be far away
    GOT_ENTRY = enum.auto()


class Relocation(NamedTuple):
    refers: Refers
    field: str  # its format for `struct`
    # The field's new value, from its old one, the address that it points to, and its own address.
    patch: Callable[[int, int, int], int]


class Machine(NamedTuple):
    jump: bytes  # 8 bytes of code that jump to the address in the 8 bytes after them
    relocations: Mapping[int, Relocation]


def _absolute(old: int, target: int, place: int) -> int:
    return target


def _relative(old: int, target: int, place: int) -> int:
    return target - place


def _branch(instruction: int, target: int, place: int) -> int:
    words = (target - place) >> 2
    if not -(1 << 25) <= words < 1 << 25:
        raise ValueError("it is too large for a branch to cross")
    return instruction | words & 0x3FF_FFFF


def _page(instruction: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return instruction | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _in_page(access_bytes: int) -> Callable[[int, int, int], int]:
    return lambda instruction, target, place: instruction | (target & 0xFFF) // access_bytes << 10


_X86_64 = Machine(
    bytes.fromhex("ff2502000000 cccc"),  # jmp *2(%rip), and padding
    {
        1: Relocation(Refers.SYMBOL, "<q", _absolute),  # 64
        2: Relocation(Refers.SYMBOL, "<i", _relative),  # PC32
        4: Relocation(Refers.CALLEE, "<i", _relative),  # PLT32
        9: Relocation(Refers.GOT_ENTRY, "<i", _relative),  # GOTPCREL
        24: Relocation(Refers.SYMBOL, "<q", _relative),  # PC64
        41: Relocation(Refers.GOT_ENTRY, "<i", _relative),  # GOTPCRELX
        42: Relocation(Refers.GOT_ENTRY, "<i", _relative),  # REX_GOTPCRELX
    },
)
_AARCH64 = Machine(
    struct.pack("<II", 0x5800_0050, 0xD61F_0200),  # ldr x16, #8; br x16
    {
        257: Relocation(Refers.SYMBOL, "<q", _absolute),  # ABS64
        260: Relocation(Refers.SYMBOL, "<q", _relative),  # PREL64
        261: Relocation(Refers.SYMBOL, "<i", _relative),  # PREL32
        275: Relocation(Refers.SYMBOL, "<I", _page),  # ADR_PREL_PG_HI21
        277: Relocation(Refers.SYMBOL, "<I", _in_page(1)),  # ADD_ABS_LO12_NC
        278: Relocation(Refers.SYMBOL, "<I", _in_page(1)),  # LDST8_ABS_LO12_NC
        282: Relocation(Refers.CALLEE, "<I", _branch),  # JUMP26
        283: Relocation(Refers.CALLEE, "<I", _branch),  # CALL26
        284: Relocation(Refers.SYMBOL, "<I", _in_page(2)),  # LDST16_ABS_LO12_NC
        285: Relocation(Refers.SYMBOL, "<I", _in_page(4)),  # LDST32_ABS_LO12_NC
        286: Relocation(Refers.SYMBOL, "<I", _in_page(8)),  # LDST64_ABS_LO12_NC
        299: Relocation(Refers.SYMBOL, "<I", _in_page(16)),  # LDST128_ABS_LO12_NC
        311: Relocation(Refers.GOT_ENTRY, "<I", _page),  # ADR_GOT_PAGE
        312: Relocation(Refers.GOT_ENTRY, "<I", _in_page(8)),  # LD64_GOT_LO12_NC
    },
)
# By the ELF header's `e_machine`.
MACHINES = {62: _X86_64, 183: _AARCH64}
