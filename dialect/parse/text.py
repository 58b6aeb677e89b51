"""Turns a file, as an editor on any system may have saved it, into the text that MLIR's parser wants."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from devir.dialect.definition.op import OPS
from devir.dialect.diagnostics import CompileError, Diagnostic, Position
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError

BYTECODE_MAGIC = b"ML\xefR"
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'

_DEVICE = re.compile(r'(#devir[.<]device<\s*)"([^"\\\n]*)"')
_LITERAL = re.compile(rf"({_STRING})|//.*")
_PROPERTIES = re.compile(
    rf"""("([\w.]++)" \s*+ \([^()]*+\) \s*+)  # an op and its operands
    <\{{ ((?:{_STRING} | (?!<\{{|\}}>)[^"])*+) \}}>  # its properties
    (?:(\s*+\{{) (?=\s*+(\}})?))?  # the start of its attributes, and their end if there are none""",
    re.VERBOSE,
)


def clean(source: str | bytes) -> str | bytes:
    """Bytecode as it is, and anything else as text without a byte-order mark and with `\\n` line ends."""
    if isinstance(source, bytes):
        if source.startswith(BYTECODE_MAGIC):
            return source
        # A stray byte becomes an escape, which is harmless in a comment and is refused in a string.
        source = source.decode(json.detect_encoding(source), errors="backslashreplace")
    text = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else text.encode(errors="replace").decode()  # no lone surrogates


def with_canonical_devices(text: str) -> str:
    """Spells each device in one way, since MLIR tells types apart by their text. No column moves."""

    def respell(match: re.Match[str]) -> str:
        try:
            return f'{match[1]}"{Device.of(match[2])}"'.ljust(len(match[0]))
        except ArgumentError:
            return match[0]

    return _DEVICE.sub(respell, text)


def without_properties(text: str) -> str:
    """Turns `<{a}> {b}` into `{a, b}` on ops defined in Python, which have no properties. No column moves."""

    def respell(match: re.Match[str]) -> str:
        head, name, properties, more, is_empty = match.groups()
        if name not in OPS and not name.startswith("devir"):
            return match[0]
        comma = "," if properties.strip() and not is_empty else " "
        return f"{head} {{{properties}" + (f"{comma} {more.replace('{', ' ')}" if more else "} ")

    return _PROPERTIES.sub(respell, text) if "<{" in text else text


def strings_in(text: str) -> Iterator[re.Match[str]]:
    return (literal for literal in _LITERAL.finditer(text) if literal[1])


def blanked(text: str) -> str:
    """The text with spaces in place of its comments and of what its strings hold."""
    return _LITERAL.sub(lambda literal: ('"' * bool(literal[1])).rjust(len(literal[0])), text)


def error_at(text: str, offset: int, name: str, message: str) -> CompileError:
    start = text.rfind("\n", 0, offset) + 1
    column = len(text[start:offset].encode()) + 1
    return CompileError(Diagnostic(Position(name, text.count("\n", 0, start) + 1, column), message))
