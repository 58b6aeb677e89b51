"""Compile a program and save it as a .devir file."""

from __future__ import annotations

import argparse
import os
import sys

from devir.commands._program import add_program_arguments, check_output, load_program
from devir.runtime.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="- is standard output (default: FILE with the suffix .devir)"
    )


def run(options: argparse.Namespace) -> None:
    if options.output is None and options.file == "-":
        raise ArgumentError("standard input has no name to give the saved program; add -o FILE")
    output = options.output or os.path.splitext(options.file)[0] + ".devir"
    if output == "-" and sys.stdout.isatty():
        raise ArgumentError("a saved program is not text, so it cannot go to a terminal; give -o a file")
    check_output(options, output, "the saved program", "-o")
    if os.path.splitext(output)[1].lower() in (".mlir", ".mlirbc"):
        raise ArgumentError(
            f"a saved program is not IR, so it cannot be named '{output}'; give -o a .devir file, "
            "or write the IR with devir-opt"
        )
    program = load_program(options)
    if output == "-":
        program._write(sys.stdout.buffer)
    else:
        program.save(output)
