"""What a check found."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from typing import Any

from devir.runtime.report.wording import counted

ERROR, WAIT, ROUND_TRIP, UPLOAD, NOT_IMITATED = "error", "wait", "round-trip", "upload", "not-imitated"


@dataclass
class Finding:
    """One kind of problem on one line, however often the line ran."""

    kind: str
    file: str
    line: int
    text: str
    notes: tuple[str, ...] = ()
    count: int = 0
    bytes: int = 0

    @property
    def message(self) -> str:
        if self.kind in (ERROR, NOT_IMITATED):
            return self.text
        return f"{self.text} ({counted(self.count, 'time')}, {counted(self.bytes, 'byte')})"

    def __str__(self) -> str:
        severity = "error" if self.kind == ERROR else "warning"
        source = linecache.getline(self.file, self.line).strip()
        return "\n".join(
            [
                f"{short_path(self.file)}:{self.line}: {severity}: {self.message}",
                *([f"    {source}"] if source else []),
                *(f"  note: {note}" for note in self.notes),
            ]
        )

    def as_json(self) -> dict[str, Any]:
        fields = ("kind", "file", "line", "message", "notes", "count", "bytes")
        return {field: getattr(self, field) for field in fields}


class Report:
    """The errors that PyTorch would raise on a GPU, and warnings of hidden costs, in the order met."""

    def __init__(self) -> None:
        self.findings: dict[tuple[str, str, int], Finding] = {}

    @property
    def errors(self) -> list[Finding]:
        return [each for each in list(self.findings.values()) if each.kind == ERROR]

    @property
    def warnings(self) -> list[Finding]:
        return [each for each in list(self.findings.values()) if each.kind != ERROR and each.count]

    def __str__(self) -> str:
        errors, warnings = self.errors, self.warnings
        summary = f"{counted(len(errors), 'error')}, {counted(len(warnings), 'warning')}"
        return "\n".join([*map(str, errors), *map(str, warnings), summary])

    __repr__ = __str__


def short_path(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
