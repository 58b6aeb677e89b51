"""Takes each chunk of the input through the reader, the passes and the printer."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import devir
from devir.console import writing
from devir.dialect.constants import Weights
from devir.dialect.diagnostics import CompileError, Diagnostic
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.files.kinds import kind_of
from devir.files.weights import read_weights, write_weights
from devir.lowering.framework.manager import Hook, PrintIR, Timing, expanded, run_passes, verify_each
from devir.lowering.framework.options import pipeline_text
from devir.lowering.framework.passes import Pass, Pipeline
from devir.opt.expectations import mismatches
from devir.runtime.errors import ArgumentError

# Text, bytecode, or the path of an exported PyTorch program.
Source = str | bytes | Path


class Driver:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.timing = Timing()
        self.failed = False
        if options.output_weights and options.split_input_file:
            raise ArgumentError("--output-weights holds one module's weights; leave out --split-input-file")
        if options.emit_bytecode and options.o == "-" and sys.stdout.isatty():
            raise ArgumentError("bytecode is not for a terminal; add -o FILE")
        self.weights = read_weights(options.weights) if options.weights else Weights()

    def run(self) -> int:
        options = self.options
        name, source = self._source()
        outputs = []
        for chunk in _chunks(source, options.split_input_file):
            module = self._transform(chunk, name)
            with self.timing.measure("Output"):
                outputs.append(b"" if module is None else self._serialize(module))
        if module is not None and options.output_weights and not self.failed:
            write_weights(options.output_weights, module.weights)
        if options.o == "-" or not self.failed:
            with writing(options.o) as stream:
                stream.write(os.fsencode(options.output_split_marker + "\n").join(outputs))
        if options.mlir_timing:
            print(self.timing, file=sys.stderr)
        return int(self.failed)

    def _source(self) -> tuple[str, Source]:
        file = self.options.input
        kind = kind_of(file)
        if kind == "saved":
            raise ArgumentError(f"'{file}' is compiled and holds no IR; give the file that it was made from")
        if kind == "ir":
            return reader.read_source(file)
        if self.options.weights:
            raise ArgumentError(f"'{file}' already has its weights; leave out --weights")
        if os.path.realpath(file) in map(
            os.path.realpath, (self.options.o, self.options.output_weights or "")
        ):
            raise ArgumentError(f"the output would replace the model '{file}'; write it to another file")
        return file, Path(file)

    def _transform(self, source: Source, name: str) -> Module | None:
        """The module after the passes, or None after an error. Reports the diagnostics."""
        options = self.options
        diagnostics: list[Diagnostic] = []
        text = source if isinstance(source, str) else ""
        module: Module | None
        try:
            with self.timing.measure("Parser"):
                module = self._read(source, name)
            if options.verify_roundtrip:
                self._check_roundtrip(module)
            if options.dump_pass_pipeline:
                with module.editing():
                    print(pipeline_text(expanded(options.passes, module)), file=sys.stderr)
            with _collecting(module, diagnostics.append):
                self._run_passes(module)
        except CompileError as error:
            module = None
            diagnostics += error.diagnostics
        if options.verify_diagnostics:
            diagnostics = mismatches(text, name, diagnostics, strict=options.verify_diagnostics == "all")
        for diagnostic in diagnostics:
            print(diagnostic.render({name: text}), file=sys.stderr)
            self.failed |= diagnostic.severity == "error"
        return module

    def _read(self, source: Source, name: str) -> Module:
        if isinstance(source, Path):
            return devir.to_ir(source)
        module = reader.parse(source, name, bool(self.options.allow_unregistered_dialect))
        module.weights = Weights(self.weights)
        return module

    def _check_roundtrip(self, module: Module) -> None:
        def generic(read: Module) -> str:
            return read.mlir.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)

        # The text is generic, as in mlir-opt, since some custom forms drop their arguments' locations.
        text = generic(module)
        for form, written in (("text", text), ("bytecode", module.bytecode())):
            if generic(self._read(written, f"<{form}>")) != text:
                raise CompileError.at(
                    module.mlir.operation.location, f"the IR reads back differently from {form}"
                )

    def _run_passes(self, module: Module) -> None:
        options = self.options
        changed, failed = bool(options.mlir_print_ir_after_change), bool(options.mlir_print_ir_after_failure)
        after_all = options.mlir_print_ir_after_all or (
            (changed or failed) and not options.mlir_print_ir_after
        )

        def printer(before_all: bool, after_all: bool) -> PrintIR:
            return PrintIR(
                lambda title, module: print(title, self._text(module), sep="\n", file=sys.stderr),
                _chosen(before_all, options.mlir_print_ir_before),
                _chosen(after_all, options.mlir_print_ir_after),
                changed,
                failed,
            )

        hooks: list[Hook] = [printer(options.mlir_print_ir_before_all, after_all)]
        hooks += [*([self._verify] if options.verify_each else []), self.timing]
        # The hooks see the passes of a pipeline. It is printed as a whole only if it is named.
        named_only = printer(before_all=False, after_all=False)
        for step in options.passes:
            with named_only(step, module) if isinstance(step, Pipeline) else contextlib.nullcontext():
                run_passes(module, [step], hooks)

    @contextlib.contextmanager
    def _verify(self, step: Pass, module: Module) -> Iterator[None]:
        with contextlib.ExitStack() as clock, verify_each(step, module):
            yield
            clock.enter_context(self.timing.measure("Verifier"))

    def _serialize(self, module: Module) -> bytes:
        if self.options.emit_bytecode:
            return module.bytecode()
        return (self._text(module, self.options.verify_each) + "\n").encode()

    def _text(self, module: Module, is_verified: bool = False) -> str:
        options = self.options
        return module.mlir.operation.get_asm(
            large_elements_limit=options.mlir_elide_elementsattrs_if_larger,
            enable_debug_info=bool(options.mlir_print_debuginfo),
            print_generic_op_form=bool(options.mlir_print_op_generic),
            use_local_scope=bool(options.mlir_print_local_scope),
            assume_verified=is_verified,
        )


def _chosen(every: bool, names: str | None) -> Callable[[str], bool]:
    return lambda name: every or name in (names or "").split(",")


def _chunks(source: Source, marker: str | None) -> Iterator[Source]:
    """Each chunk starts with blank lines in place of those before it, so that its line numbers are true."""
    if not marker or not isinstance(source, str):
        yield source
        return
    lines = 0
    for chunk in re.split(rf"^[ \t]*{re.escape(marker)}[ \t]*$", source, flags=re.MULTILINE):
        yield "\n" * lines + chunk
        lines += chunk.count("\n")


@contextlib.contextmanager
def _collecting(module: Module, keep: Callable[[Diagnostic], None]) -> Iterator[None]:
    """Hands over the warnings and remarks of MLIR's passes. Errors arrive as exceptions."""

    def handle(diagnostic: ir.Diagnostic) -> bool:
        keep(Diagnostic.from_mlir(diagnostic))
        return True

    with module.mlir.context.attach_diagnostic_handler(handle):
        yield
