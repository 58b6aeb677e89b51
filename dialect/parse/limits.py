"""Refuses text that would crash or stall MLIR, whose parser and printer recurse without a bound."""

from __future__ import annotations

import re
from collections.abc import Iterator

from devir.dialect.parse.text import blanked, error_at, strings_in
from devir.runtime.memory.layout import MAX_RANK

MAX_NESTING = 256
# An alias may stand for this many characters more than the whole text has.
MAX_EXPANSION = 2**24

_TOO_DEEP = f"brackets, regions and aliases nest more than {MAX_NESTING} deep; flatten them"
_TOO_EXPANDED = f"an alias expands to over {MAX_EXPANSION} characters; use fewer aliases inside aliases"
_ESCAPE = re.compile(rb"\\(?:x?([0-9a-fA-F]{2})|.)")
_OPERATOR = r"(?:[-+*]|floordiv|ceildiv|mod\b)"
_TERM = rf"(?:\s++|(?!{_OPERATOR})[^,=:])*+{_OPERATOR}"
_SIZE = r"(?:\d++|\?)\s*+x\s*+"
_TOO_LONG = {
    rf"[,=:](?:{_TERM}){{1001}}": "an expression has more than 1000 operators; split it",
    rf"<\s*+(?:{_SIZE}){{{MAX_RANK + 1}}}": f"a type has more than {MAX_RANK} dimensions; merge some",
    r"\d(?<![0-9a-fA-F]\d)[0-9a-fA-FxX]{1000}": "a number has more than 1000 digits",
}
# The first alternative only saves time, since a blanked constant may be most of the text.
_STRUCTURE = re.compile(
    r"""\s{16,}+ | -> | (?P<open>[(\[{] | <(?!\s*+=)) | (?P<close>[)\]}>])
    | (?P<alias>[#!][\w$.-]++)(?P<defined>\s*+=)?
    | (?P<operation>[%@] | \bmodule\b | "\s*+(?=\())""",
    re.VERBOSE,
)


def check_limits(text: str, name: str) -> None:
    """Syntax is left to the parser."""
    for offset, message in _excesses(text):
        raise error_at(text, offset, name, message)


def _excesses(text: str) -> Iterator[tuple[int, str]]:
    code = blanked(text)
    yield from _too_deep(code)
    for pattern, message in _TOO_LONG.items():
        yield from ((match.start(), message) for match in re.finditer(pattern, code))
    for string in strings_in(text):
        if "\\" in string[0] and not _is_utf8(string[0]):
            remedy = "save the file as UTF-8, and keep binary data in dense<...>"
            yield string.start(), f"this string is not UTF-8; {remedy}"


def _too_deep(code: str) -> Iterator[tuple[int, str]]:
    """An alias nests and is as long as what it stands for. Its definition ends at the next, or at an op."""
    depths: dict[str | None, int] = {}
    lengths: dict[str | None, int] = {}
    brackets: list[str] = []
    defining, position = None, 0
    for token in _STRUCTURE.finditer(code):
        kind, used = token.lastgroup, token["alias"]
        if kind == "open":
            brackets.append(token[0])
        elif kind == "close":
            if brackets and (token[0] != ">" or brackets[-1] == "<"):  # `>` is also a comparison.
                brackets.pop()
        elif kind == "defined" and not brackets:
            defining, used, position = used, None, token.end()
        elif (kind == "operation" and not brackets) or (used and used == defining):
            defining = None
        reached = len(brackets) + depths.get(used, 0)
        if reached > MAX_NESTING:
            yield token.start(), _TOO_DEEP
        if defining:
            depths[defining] = max(depths.get(defining, 0), reached)
            lengths[defining] = lengths.get(defining, 0) + lengths.get(used, 0) + token.end() - position
            position = token.end()
            if lengths[defining] > len(code) + MAX_EXPANSION:
                yield token.start(), _TOO_EXPANDED


def _is_utf8(literal: str) -> bool:
    """The bindings abort the process when they hand Python a name that is not. `clean` wrote any `\\x`."""
    spelt = _ESCAPE.sub(lambda escape: bytes([int(escape[1] or b"20", 16)]), literal.encode())
    return spelt.decode(errors="ignore").encode() == spelt
