"""Refuses text that would crash or stall MLIR, whose parser and printer recurse without a bound."""

from __future__ import annotations

import re
from dataclasses import dataclass

from devir.dialect.diagnostics import CompileError
from devir.dialect.parse.text import error_at
from devir.runtime.memory.layout import MAX_RANK

MAX_NESTING = 256
MAX_OPERATORS = 1000
MAX_DIGITS = 1000
# An alias may stand for this many characters more than the whole text has.
MAX_EXPANSION = 2**24

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_TOKEN = re.compile(
    rf"""(?P<generic>"[\w.]++"(?=\s*+\()) | (?P<string>{_STRING}) | //.* | ->
    | (?P<open>[(\[{{<]) | (?P<close>[)\]}}>]) | (?P<separator>[,=:])
    | (?P<alias>[#!][\w$.-]++)(?P<defined>(?:\s|//.*)*+=)?
    | (?P<operation>[%@]|\bmodule\b)
    | (?P<operator>[-+*]|(?:floordiv|ceildiv|mod)\b)
    | (?P<rank>(?<![\dx])(?:(?:\d++|\?)\s*+x\s*+){{{MAX_RANK + 1}}})
    | (?P<digits>(?<![0-9a-fA-F])\d[0-9a-fA-FxX]{{{MAX_DIGITS}}})""",
    re.VERBOSE | re.ASCII,
)
_PROBLEMS = {
    "nesting": f"brackets, regions and aliases nest more than {MAX_NESTING} deep; flatten them",
    "operator": f"an expression has more than {MAX_OPERATORS} operators; split it",
    "rank": f"a type has more than {MAX_RANK} dimensions; merge some",
    "digits": f"a number has more than {MAX_DIGITS} digits",
    "expansion": f"an alias expands to over {MAX_EXPANSION} characters; use fewer aliases inside aliases",
    "string": "the escapes in this string are not UTF-8; keep binary data in dense<...>",
}


@dataclass
class _Alias:
    depth: int = 0
    length: int = 0


def screen(text: str, name: str) -> None:
    """Raises at the first place where `text` passes a limit. Syntax is left to the parser."""
    brackets: list[str] = []
    aliases: dict[str, _Alias] = {}
    defining: _Alias | None = None
    operators = position = 0
    for token in _TOKEN.finditer(text):
        kind, problem, depth = token.lastgroup, None, len(brackets)
        if kind == "separator":
            operators = 0
        elif kind == "open":
            brackets.append(token[0])
            depth += 1
        elif kind == "close":
            _close(brackets, token[0])
        elif kind == "defined" and not brackets:
            defining = aliases[token["alias"]] = _Alias()
            position = token.end()
        elif kind in ("alias", "defined") and (used := aliases.get(token["alias"])):
            # An alias cannot hold itself, so its use shows that its definition has ended.
            defining = None if used is defining else defining
            depth += used.depth
            if defining:
                defining.length += used.length
        elif kind in ("operation", "generic") and not brackets:
            defining = None
        elif kind == "operator":
            operators += 1
            problem = kind if operators > MAX_OPERATORS else None
        elif kind in ("rank", "digits") or (kind == "string" and not _is_utf8(token[0])):
            problem = kind
        if defining:
            defining.depth = max(defining.depth, depth)
            defining.length += token.end() - position
            position = token.end()
            problem = "expansion" if defining.length > len(text) + MAX_EXPANSION else problem
        if problem := "nesting" if depth > MAX_NESTING else problem:
            raise error_at(text, token.start(), name, _PROBLEMS[problem])


def _close(brackets: list[str], closer: str) -> None:
    """`<` and `>` are also comparisons, so they pair only with each other."""
    while closer != ">" and brackets[-1:] == ["<"]:
        brackets.pop()
    if brackets and (closer != ">" or brackets[-1] == "<"):
        brackets.pop()


def _is_utf8(literal: str) -> bool:
    """The bindings abort the process when they hand Python a name that is not."""
    if "\\" in literal:
        escapes = re.compile(rb"\\(?:([0-9a-fA-F]{2})|.)")
        try:
            escapes.sub(lambda escape: bytes([int(escape[1] or b"20", 16)]), literal.encode()).decode()
        except UnicodeDecodeError:
            return False
    return True


def custom_form_error(text: str, name: str) -> CompileError | None:
    """MLIR fails without a word on `devir.add %a, %b`, since ops defined in Python have no parser."""
    for token in re.finditer(
        rf"{_STRING}|//.*|(?<![\w$.#!@%^])(devir(?:_host)?\.\w++)(?![\w.]*\s*[=,}}])", text
    ):
        if token[1]:
            message = (
                f"'{token[1]}' op has only the generic form; write \"{token[1]}\"(operands) : (types) -> type"
            )
            return error_at(text, token.start(), name, message)
    return None
