"""Source locations, and errors that point at them."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from devir.dialect.mlir import ir
from devir.runtime.errors import Error

# How many characters of a line or a message are shown on each side of a cut.
_WIDTH = 1000


@dataclass(frozen=True)
class Position:
    file: str
    line: int
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def make_location(position: Position | None, module_path: str = "") -> ir.Location:
    """A source position, named after the submodule that it ran in: `loc("encoder.0"("model.py":3:1))`."""
    location = (
        ir.Location.file(position.file, position.line, position.column) if position else ir.Location.unknown()
    )
    return ir.Location.name(module_path, location) if module_path else location


def _parts(location: ir.Location) -> Iterator[ir.Location]:
    pending = [location]
    while pending:
        part = pending.pop()
        yield part
        if isinstance(part, ir.NameLoc):
            pending.append(part.child_loc)
        elif isinstance(part, ir.CallSiteLoc):
            pending += [part.caller, part.callee]
        elif isinstance(part, ir.FusedLoc):
            pending += reversed(part.locations)


def position_of(location: ir.Location) -> Position | None:
    for part in _parts(location):
        if isinstance(part, ir.FileLineColLoc):
            return Position(part.filename, part.start_line, part.start_col)
    return None


def module_path_of(location: ir.Location) -> str:
    return next((part.name_str for part in _parts(location) if isinstance(part, ir.NameLoc)), "")


def describe(location: ir.Location) -> str:
    """A location as `file:line:column (module.path)`."""
    path = module_path_of(location)
    return f"{position_of(location) or '<unknown>'}" + (f" ({path})" if path else "")


@dataclass(frozen=True)
class Diagnostic:
    position: Position | None
    message: str
    severity: str = "error"
    notes: tuple[Diagnostic, ...] = ()

    @staticmethod
    def error(location: ir.Location, message: str, notes: Iterable[Diagnostic] = ()) -> Diagnostic:
        return Diagnostic(position_of(location), message, "error", tuple(notes))

    @staticmethod
    def note(location: ir.Location, message: str) -> Diagnostic:
        return Diagnostic(position_of(location), message, "note")

    @staticmethod
    def from_mlir(info: ir.DiagnosticInfo) -> Diagnostic:
        notes = tuple(map(Diagnostic.from_mlir, info.notes))
        location = ir.Location.from_attr(info.location.attr, info.location.context)  # as its concrete class
        return Diagnostic(position_of(location), info.message, info.severity.name.lower(), notes)

    def render(self, sources: Mapping[str, str]) -> str:
        """The message, its line and a caret. Files that are not in `sources` are read from disk."""
        where = self.position
        lines = [f"{where or '<unknown>:0'}: {self.severity}: {_clipped(self.message)}"]
        if where:
            text = sources[where.file].split("\n") if where.file in sources else _lines_on_disk(where.file)
            if 0 < where.line <= len(text):
                lines += _pointing_at(text[where.line - 1].rstrip(), where.column)
        return "\n".join(lines + [note.render(sources) for note in self.notes])


def _clipped(text: str) -> str:
    return text if len(text) <= 2 * _WIDTH else f"{text[:_WIDTH]} ... {text[-_WIDTH:]}"


def _lines_on_disk(file: str) -> list[str]:
    # A location may name anything, and reading a device or a pipe may never end.
    return linecache.getlines(file) if os.path.isfile(file) else []


def _pointing_at(line: str, column: int) -> list[str]:
    """The line, or the part of a long one around `column`, and a caret. A column counts bytes."""
    at = len(line.encode()[: max(column - 1, 0)].decode(errors="ignore"))
    start = max(at - _WIDTH, 0)
    shown = "".join(c if c.isprintable() or c == "\t" else "?" for c in line[start : at + _WIDTH])
    return [shown, "".join(c if c == "\t" else " " for c in shown[: at - start]) + "^"]


class CompileError(Error):
    """The program cannot be compiled. `diagnostics` says where and why."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics
        self.sources: dict[str, str] = {}

    @staticmethod
    def at(location: ir.Location, message: str) -> CompileError:
        return CompileError(Diagnostic.error(location, message))

    @staticmethod
    def from_mlir(error: ir.MLIRError) -> CompileError:
        found = [Diagnostic.from_mlir(info) for info in error.error_diagnostics]
        return CompileError(*(found or [Diagnostic(None, error.message)]))

    def __str__(self) -> str:
        return "\n".join(diagnostic.render(self.sources) for diagnostic in self.diagnostics)


class Invalid(Error):
    """A broken type rule. Whoever knows the op's location turns it into a diagnostic."""
