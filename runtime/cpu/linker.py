"""Links ELF objects into this process, which spares a saved program the time and memory of LLVM.

A library is one mapping, so that its sections reach each other however crowded the address space is.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Iterable

from devir.runtime.cpu import elf
from devir.runtime.cpu.relocations import MACHINES, Refers
from devir.runtime.errors import Error

_WRITABLE, _ALLOCATED = 1, 2
# Each symbol has a stub: a jump, and the symbol's address, which also serves as its entry in the GOT.
_STUB = struct.Struct("<8sQ")
_GOT_ENTRY_OFFSET = 8


class CodePages:
    """Memory that is first written and then run. It is unmapped when this is dropped."""

    def __init__(self, nbytes: int) -> None:
        self.memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def write(self, offset: int, content: bytes) -> None:
        self.memory[offset : offset + len(content)] = content

    def seal(self) -> None:
        # On Arm, Linux brings the instruction cache up to date when a page first becomes executable.
        start, nbytes = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self.memory))
        if _system().mprotect(start, nbytes, mmap.PROT_READ | mmap.PROT_EXEC):
            raise Error(f"this system does not let devir run its code: {os.strerror(ctypes.get_errno())}")


class Library:
    """`library[symbol]` is a function's address. The code is unloaded when the library is dropped."""

    def __init__(self, source: elf.Object, symbols: Iterable[str]) -> None:
        self._offsets, end = _lay_out(source)
        self._pages = CodePages(end)
        for number, offset in self._offsets.items():
            self._pages.write(offset, source.content(source.sections[number]))
        addresses = self._resolve(source)
        self._relocate(source, addresses)
        self._pages.seal()
        self._addresses = {
            source.name_of(symbol).decode(): address
            for symbol, address in zip(source.symbols, addresses, strict=True)
            if symbol.is_function and symbol.section in self._offsets
        }
        if missing := set(symbols) - self._addresses.keys():
            raise ValueError(f"it lacks the function {min(missing)}")

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._addresses

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def _resolve(self, source: elf.Object) -> list[int]:
        """The address of each symbol, which its stub gets too."""
        addresses, jump = [], MACHINES[source.machine].jump
        for number, symbol in enumerate(source.symbols):
            if symbol.section in self._offsets:
                address = self._pages.address + self._offsets[symbol.section] + symbol.value
            else:
                name = source.name_of(symbol).decode()
                address = _system_address(name) if name and symbol.section == elf.UNDEFINED else 0
            _STUB.pack_into(self._pages.memory, number * _STUB.size, jump, address)
            addresses.append(address)
        return addresses

    def _relocate(self, source: elf.Object, addresses: list[int]) -> None:
        memory, base = self._pages.memory, self._pages.address
        known = MACHINES[source.machine].relocations
        for section in source.sections:
            if section.type != elf.RELOCATIONS or section.info not in self._offsets:
                continue
            for offset, kind, number, addend in elf.RELOCATION.iter_unpack(source.content(section)):
                if kind not in known:
                    raise ValueError(f"it has a relocation of the unknown kind {kind}")
                refers, field, patch = known[kind]
                target, stub = addresses[number], base + number * _STUB.size
                if refers is Refers.GOT_ENTRY:
                    target = stub + _GOT_ENTRY_OFFSET
                elif refers is Refers.CALLEE and source.symbols[number].section == elf.UNDEFINED:
                    target = stub
                offset += self._offsets[section.info]
                (old,) = struct.unpack_from(field, memory, offset)
                struct.pack_into(field, memory, offset, patch(old, target + addend, base + offset))


def link(objects: Iterable[bytes], symbols: Iterable[str]) -> Library:
    """The objects must be for this machine, have no writable data, and define the functions `symbols`."""
    try:
        images = list(objects)
        return Library(elf.Object(images[0] if len(images) == 1 else elf.join(images, "")), symbols)
    except (ValueError, LookupError, struct.error) as error:
        raise Error(f"cannot load this program's code: {error!r}; compile it again") from None


def _lay_out(source: elf.Object) -> tuple[dict[int, int], int]:
    """The offset of each section that is loaded, by its number, and their end. The stubs come first."""
    offsets, end = {}, _STUB.size * len(source.symbols)
    for number, section in enumerate(source.sections):
        if section.flags & _ALLOCATED:
            is_constant = source.name_of(section).startswith(b".data.rel.ro")
            if section.size and section.flags & _WRITABLE and not is_constant:
                raise ValueError("it has writable data")
            offsets[number] = end + -end % max(section.alignment, 1)
            end = offsets[number] + section.size
    return offsets, end


@functools.cache
def _system() -> ctypes.CDLL:
    """Python itself is linked with the C library, libm and pthreads."""
    return ctypes.CDLL(None, use_errno=True)


def _system_address(name: str) -> int:
    try:
        return ctypes.cast(_system()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise ValueError(f"it needs the function {name}, which this system lacks") from None
