"""Write a CPU program as an object file, weights and a header for C.

The folder gets NAME.o, NAME.weights, NAME.h and the headers that NAME.h includes.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from devir.commands._program import add_program_arguments, load_program
from devir.runtime.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument("-o", "--output", default=".", metavar="FOLDER", help="(default: the current one)")
    parser.add_argument("--name", help="of the files, and the prefix of the functions (default: FILE's stem)")


def run(options: argparse.Namespace) -> None:
    from devir.c_export.bundle import write_bundle
    from devir.c_export.header import identifier

    name = options.name
    if name is None:
        stem = identifier(Path(options.file).stem)
        name = stem if _is_free(stem) else identifier(f"model {stem}")
    if not _is_free(name):
        raise ArgumentError(
            f"--name {name!r} is not valid; use a C identifier that does not start with 'devir'"
        )
    if options.threads is not None:
        raise ArgumentError(f"a C program gives its threads to {name}_open; leave out --threads")
    write_bundle(load_program(options)._contents(), Path(options.output), name)


def _is_free(name: str) -> bool:
    return re.fullmatch(r"(?!devir)[A-Za-z]\w{0,99}", name, re.ASCII) is not None
