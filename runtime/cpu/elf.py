"""Reads relocatable 64-bit little-endian ELF objects, and joins them as `ld -r` would."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")

_NULL, _SYMTAB, _STRTAB, RELOCATIONS, _NOBITS = 0, 2, 3, 4, 8
UNDEFINED, _FIRST_RESERVED = 0, 0xFF00
_LOCAL, _FUNCTION = 0, 2


class _Section(NamedTuple):
    name: int
    type: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_function(self) -> bool:
        return self.info & 0xF == _FUNCTION


class Object:
    def __init__(self, image: bytes) -> None:
        self.image = image
        *_, table, _, _, _, _, _, count, names = self.header = _HEADER.unpack_from(image)
        self.machine = self.header[2]
        self.sections = [
            _Section(*_SECTION.unpack_from(image, table + i * _SECTION.size)) for i in range(count)
        ]
        (symbols,) = (section for section in self.sections if section.type == _SYMTAB)
        self.symbols = [_Symbol(*fields) for fields in _SYMBOL.iter_unpack(self.content(symbols))]
        self._section_names, self._symbol_names = names, symbols.link

    def content(self, section: _Section) -> bytes:
        return b"" if section.type == _NOBITS else self.image[section.offset : section.offset + section.size]

    def name_of(self, entry: _Section | _Symbol) -> bytes:
        table = self._section_names if isinstance(entry, _Section) else self._symbol_names
        start = self.sections[table].offset + entry.name
        return self.image[start : self.image.index(0, start)]


def join(images: Sequence[bytes], exported: str) -> bytes:
    """Every symbol but `exported` becomes local, so that one application can hold several programs."""
    objects = [Object(image) for image in images]
    strings = bytearray(1)

    def string(text: bytes) -> int:
        strings.extend(text + b"\0")
        return len(strings) - len(text) - 1

    kept = [
        (each, index)
        for each in objects
        for index, section in enumerate(each.sections)
        if section.type not in (_NULL, _SYMTAB, _STRTAB)
    ]
    section_numbers = {key: number for number, key in enumerate(kept, 1)}

    # A global symbol is known by its name, and a local one by its place.
    symbols: dict[object, _Symbol] = {}
    keys: dict[tuple[Object, int], object] = {}
    for each in objects:
        for index, symbol in enumerate(each.symbols):
            name = each.name_of(symbol)
            key = keys[each, index] = index and ((each, index) if symbol.info >> 4 == _LOCAL else name)
            if UNDEFINED < symbol.section < _FIRST_RESERVED:
                info = symbol.info if name == exported.encode() else symbol.info & 0xF
                symbol = symbol._replace(section=section_numbers[each, symbol.section], info=info)
            if key not in symbols or symbol.section != UNDEFINED:
                symbols[key] = symbol._replace(name=string(name) if name else 0)
    order = sorted(symbols, key=lambda key: symbols[key].info >> 4 != _LOCAL)
    symbol_numbers = {key: number for number, key in enumerate(order)}

    symbol_table = len(kept) + 1
    sections = [(_Section(0, _NULL, alignment=0), b"")]
    for each, index in kept:
        section, content = each.sections[index], each.content(each.sections[index])
        section = section._replace(name=string(each.name_of(section)))
        if section.type == RELOCATIONS:
            section = section._replace(link=symbol_table, info=section_numbers[each, section.info])
            content = b"".join(
                RELOCATION.pack(offset, kind, symbol_numbers[keys[each, symbol]], addend)
                for offset, kind, symbol, addend in RELOCATION.iter_unpack(content)
            )
        sections.append((section, content))
    locals_count = sum(symbol.info >> 4 == _LOCAL for symbol in symbols.values())
    table = _Section(
        string(b".symtab"),
        _SYMTAB,
        link=symbol_table + 1,
        info=locals_count,
        alignment=8,
        entry_size=_SYMBOL.size,
    )
    sections.append((table, b"".join(_SYMBOL.pack(*symbols[key]) for key in order)))
    sections.append((_Section(string(b".strtab"), _STRTAB), bytes(strings)))
    return _image(objects[0], sections)


def _image(model: Object, sections: Sequence[tuple[_Section, bytes]]) -> bytes:
    """An object for the same machine as `model`. Its last section holds all names."""
    image, table = bytearray(_HEADER.size), bytearray()
    for section, content in sections:
        image.extend(bytes(-len(image) % max(section.alignment, 8)))
        size = section.size if section.type == _NOBITS else len(content)
        table += _SECTION.pack(*section._replace(offset=section.type and len(image), size=size))
        image += content
    image.extend(bytes(-len(image) % 8))
    header = model.header
    _HEADER.pack_into(image, 0, *header[:6], len(image), *header[7:12], len(sections), len(sections) - 1)
    return bytes(image + table)
