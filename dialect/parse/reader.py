"""Reads modules from MLIR text and bytecode."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace

from devir.dialect.definition.op import OPS
from devir.dialect.diagnostics import CompileError, Diagnostic
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.parse.bytecode import disassemble
from devir.dialect.parse.limits import check_limits
from devir.dialect.parse.names import name_shared_state
from devir.dialect.parse.text import blanked, clean, error_at, with_canonical_devices, without_properties
from devir.dialect.registration import new_context
from devir.dialect.traversal import blocks_of, nested_operations
from devir.runtime.errors import ArgumentError

# What MLIR's parser calls every text that it is handed.
_UNNAMED = "-"


def read_source(path: str | os.PathLike[str]) -> tuple[str, str | bytes]:
    """The name that diagnostics give the file, and its text or bytecode. `-` is standard input."""
    if path == "-":
        return "<stdin>", clean(sys.stdin.buffer.read() if sys.stdin else b"")
    name = os.fsencode(path).decode(errors="backslashreplace")
    try:
        with open(path, "rb") as file:
            return name, clean(file.read())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read '{name}': {getattr(error, 'strerror', error)}") from None


def read_file(path: str | os.PathLike[str]) -> Module:
    """The verified module in a file of text or bytecode."""
    name, source = read_source(path)
    return parse(source, name)


def parse(source: str | bytes, name: str = "<string>", allow_unregistered: bool = False) -> Module:
    """A verified module. `name` is the file name in its locations."""
    context = new_context()
    context.allow_unregistered_dialects = allow_unregistered
    source = clean(source)
    if isinstance(source, bytes):
        text, sources = disassemble(source, name, context), {}
    else:
        text, sources = source, {name: source}
    try:
        check_limits(text, name)
        module = Module(_parse_text(text, name, context), sources=sources)
    except CompileError as error:
        error.sources.update(sources or {name: ""})
        raise
    if sources:
        with module.editing():
            _name_locations(module, name)
    module.verify_signatures()
    name_shared_state(module)
    return module


def available_dialects() -> list[str]:
    """The bindings cannot list them, but MLIR's parser does when it meets an unknown one."""
    try:
        parse("no_such_dialect.op")
    except CompileError as error:
        listed = error.diagnostics[0].notes[0].message
    return re.findall(r"[:,] (\w+)", listed)


def _parse_text(text: str, name: str, context: ir.Context) -> ir.Module:
    """MLIR's parser also runs the ops' verifiers."""
    try:
        return ir.Module.parse(without_properties(with_canonical_devices(text)), context)
    except ir.MLIRError as error:
        found = CompileError.from_mlir(error).diagnostics
        explained = None if error.error_diagnostics else _custom_form_error(text, name)
        raise explained or CompileError(*(_named(_with_plugin_hint(each), name) for each in found)) from None


def _with_plugin_hint(diagnostic: Diagnostic) -> Diagnostic:
    """MLIR's own advice is a flag that only devir-opt has, and that leaves the op without a meaning."""
    if "unregistered dialect" not in diagnostic.message:
        return diagnostic
    hint = "if a plugin declares the op, install that plugin, or give devir-opt --load-pass-plugin"
    return replace(diagnostic, message=f"{diagnostic.message}; {hint}")


def _custom_form_error(text: str, name: str) -> CompileError | None:
    """MLIR fails without a word on `devir.add %a, %b`, since ops defined in Python have no parser."""
    for word in re.finditer(r"(?<![\w$.#!@%^])\w++\.\w++(?![\w.]*\s*[=,}])", blanked(text)):
        if word[0] in OPS or word[0].startswith("devir"):
            remedy = f'write "{word[0]}"(operands) : (types) -> type'
            return error_at(text, word.start(), name, f"'{word[0]}' op has only the generic form; {remedy}")
    return None


def _named(diagnostic: Diagnostic, name: str) -> Diagnostic:
    where = diagnostic.position
    if where and where.file == _UNNAMED:
        where = replace(where, file=name)
    return replace(diagnostic, position=where, notes=tuple(_named(note, name) for note in diagnostic.notes))


def _name_locations(module: Module, name: str) -> None:
    def named(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == _UNNAMED:
            return ir.Location.file(name, location.start_line, location.start_col)
        return location

    for operation in nested_operations(module.mlir.operation):
        operation.location = named(operation.location)
        for block in blocks_of(operation):
            for argument in block.arguments:
                argument.set_location(named(argument.location))
