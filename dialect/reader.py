"""Reads modules from MLIR text and bytecode."""

from __future__ import annotations

from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.registration import new_context


def parse(source: str | bytes, name: str = "-") -> Module:
    """A verified module. `name` is the file name in its locations."""
    try:
        module = Module(ir.Module.parse(source, new_context()))
    except ir.MLIRError as error:
        raise CompileError.from_mlir(error) from None
    module.verify()
    return module
