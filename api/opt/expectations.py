"""Checks diagnostics against `expected-error` comments, as `mlir-opt --verify-diagnostics` does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from devir.dialect.diagnostics import CompileError, Diagnostic, Position

_COMMENT = re.compile(
    r"expected-(?P<severity>error|note|remark|warning)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-][0-9]{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass
class _Expectation:
    comment: Position
    severity: str
    text: str
    pattern: re.Pattern[str]
    met: bool = False


def mismatches(text: str, file: str, produced: Iterable[Diagnostic], strict: bool) -> list[Diagnostic]:
    """An error for each expectation that was not met and, if `strict`, for each diagnostic without one."""
    expected = _expectations(text, file)
    problems = []
    for diagnostic in _with_notes(produced):
        where, severity = diagnostic.position, diagnostic.severity
        candidates = expected.get((where.file, where.line) if where else None, [])
        similar = [one for one in candidates if one.pattern.search(diagnostic.message)]
        if exact := [one for one in similar if one.severity == severity]:
            next((one for one in exact if not one.met), exact[0]).met = True
        elif strict and similar:
            message = f"'{severity}' diagnostic emitted when expecting a '{similar[0].severity}'"
            problems.append(Diagnostic(where, message))
        elif strict:
            problems.append(Diagnostic(where, f"unexpected {severity}: {diagnostic.message}"))
    return problems + [
        Diagnostic(one.comment, f'expected {one.severity} "{one.text}" was not produced')
        for group in expected.values()
        for one in group
        if not one.met
    ]


def _with_notes(diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    for diagnostic in diagnostics:
        yield diagnostic
        yield from (note for note in diagnostic.notes if not note.message.startswith("see current operation"))


def _expectations(text: str, file: str) -> dict[tuple[str, int] | None, list[_Expectation]]:
    """By the file and line that they refer to, or None for an unknown location."""
    lines = enumerate(text.split("\n"), 1)
    comments = {number: match for number, line in lines if (match := _COMMENT.search(line))}
    expected: dict[tuple[str, int] | None, list[_Expectation]] = {}
    for number, match in comments.items():
        comment, where = Position(file, number, match.start() + 1), match["where"] or "+0"
        if where in ("above", "below"):
            while number in comments:
                number += 1 if where == "below" else -1
        elif where != "unknown":
            number += int(where)
        expectation = _Expectation(comment, match["severity"], match["text"], _pattern(match, comment))
        expected.setdefault(None if where == "unknown" else (file, number), []).append(expectation)
    return expected


def _pattern(match: re.Match[str], comment: Position) -> re.Pattern[str]:
    """With `-re`, what stands between inner `{{` and `}}` is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", match["text"]) if match["regex"] else [match["text"]]
    try:
        return re.compile(
            "".join(f"({part})" if at % 2 else re.escape(part) for at, part in enumerate(parts))
        )
    except re.error as error:
        raise CompileError(Diagnostic(comment, f"invalid regex: {error.msg}")) from None
