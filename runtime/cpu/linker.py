"""Links x86-64 objects into this process, which spares a saved program the time and memory of LLVM."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Iterable

from devir.runtime.cpu import elf
from devir.runtime.errors import Error

_WRITABLE, _ALLOCATED = 1, 2
_ABSOLUTE_64, _RELATIVE_32, _CALL_32, _RELATIVE_64 = 1, 2, 4, 24
_TABLE_32 = (9, 41, 42)  # GOTPCREL, and its two forms that a linker may relax
# `jmp *2(%rip)`, two bytes of padding, and the address, which also serves as the symbol's entry in the GOT.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\0\0\0\xcc\xcc"


class Library:
    """`library[symbol]` is an address. The code is unloaded when the library is dropped."""

    def __init__(self, image: bytes, symbols: Iterable[str]) -> None:
        source = elf.Object(image)
        offsets, end = {}, _STUB.size * len(source.symbols)
        for number, section in enumerate(source.sections):
            if section.flags & _ALLOCATED:
                if (
                    section.size
                    and section.flags & _WRITABLE
                    and not source.name_of(section).startswith(b".data.rel.ro")
                ):
                    raise ValueError("it has writable data")
                offsets[number] = end + -end % max(section.alignment, 1)
                end = offsets[number] + section.size
        self._memory = mmap.mmap(-1, end, flags=mmap.MAP_PRIVATE)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for number, offset in offsets.items():
            content = source.content(source.sections[number])
            self._memory[offset : offset + len(content)] = content

        defined, addresses = {}, []
        for number, symbol in enumerate(source.symbols):
            name = source.name_of(symbol).decode()
            if symbol.section in offsets:
                defined[number] = self._base + offsets[symbol.section] + symbol.value
                addresses.append(defined[number])
            else:
                addresses.append(_system_address(name) if name and symbol.section == elf.UNDEFINED else 0)
            _STUB.pack_into(self._memory, number * _STUB.size, _JUMP, addresses[-1])
        for section in source.sections:
            if section.type == elf.RELOCATIONS and section.info in offsets:
                for offset, kind, number, addend in elf.RELOCATION.iter_unpack(source.content(section)):
                    stub = self._base + number * _STUB.size
                    target = stub if kind == _CALL_32 and number not in defined else addresses[number]
                    target = stub + len(_JUMP) if kind in _TABLE_32 else target
                    self._relocate(offsets[section.info] + offset, kind, target + addend)
        named = {source.name_of(source.symbols[number]).decode(): at for number, at in defined.items()}
        self._addresses = {symbol: named[symbol] for symbol in symbols}
        if _system().mprotect(
            ctypes.c_void_p(self._base), ctypes.c_size_t(end), mmap.PROT_READ | mmap.PROT_EXEC
        ):
            raise Error(f"this system does not let devir run its code: {os.strerror(ctypes.get_errno())}")

    def _relocate(self, offset: int, kind: int, target: int) -> None:
        if kind not in (_ABSOLUTE_64, _RELATIVE_64, _RELATIVE_32, _CALL_32, *_TABLE_32):
            raise ValueError(f"it has a relocation of the unknown kind {kind}")
        origin = 0 if kind == _ABSOLUTE_64 else self._base + offset
        layout = "<q" if kind in (_ABSOLUTE_64, _RELATIVE_64) else "<i"
        struct.pack_into(layout, self._memory, offset, target - origin)

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]


def link(objects: Iterable[bytes], symbols: Iterable[str]) -> Library:
    try:
        images = list(objects)
        return Library(images[0] if len(images) == 1 else elf.join(images, ""), symbols)
    except (ValueError, LookupError, struct.error) as error:
        raise Error(f"cannot load this program's code: {error!r}; compile it again") from None


@functools.cache
def _system() -> ctypes.CDLL:
    """Python itself is linked with the C library, libm and pthreads."""
    return ctypes.CDLL(None, use_errno=True)


def _system_address(name: str) -> int:
    try:
        return ctypes.cast(_system()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise ValueError(f"it needs the function {name}, which this system lacks") from None
