"""Turns a file, as an editor on any system may have saved it, into the text that MLIR's parser wants."""

from __future__ import annotations

import codecs
import re

from devir.dialect.diagnostics import CompileError, Diagnostic, Position
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError

BYTECODE_MAGIC = b"ML\xefR"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# IR starts with ASCII, so without a mark its zero bytes tell the encoding.
_ZEROS = {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}
_DEVICE = re.compile(r'(#devir[.<]device<\s*)"([^"\\\n]*)"')


def clean(source: str | bytes) -> str | bytes:
    """Bytecode as it is, and anything else as text without a byte-order mark and with `\\n` line ends."""
    if isinstance(source, bytes):
        if source.startswith(BYTECODE_MAGIC):
            return source
        source = _decode(source)
    text = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else text.encode(errors="replace").decode()  # no lone surrogates


def _decode(data: bytes) -> str:
    marked = (encoding for mark, encoding in _MARKS.items() if data.startswith(mark))
    if encoding := next(marked, _ZEROS.get(tuple(byte == 0 for byte in data[:4]))):  # type: ignore[arg-type]
        return data.decode(encoding, errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        # Outside comments and strings IR is ASCII, so the usual cause is an accent saved by Windows.
        return data.decode("cp1252", errors="replace")


def with_canonical_devices(text: str) -> str:
    """Spells each device in one way, since MLIR tells types apart by their text. No column moves."""

    def respell(match: re.Match[str]) -> str:
        try:
            return f'{match[1]}"{Device.of(match[2])}"'.ljust(len(match[0]))
        except ArgumentError:
            return match[0]

    return _DEVICE.sub(respell, text)


def error_at(text: str, offset: int, name: str, message: str) -> CompileError:
    start = text.rfind("\n", 0, offset) + 1
    column = len(text[start:offset].encode()) + 1
    return CompileError(Diagnostic(Position(name, text.count("\n", 0, start) + 1, column), message))
