"""From a file and the compile options on the command line to a program."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import devir
from devir import progress
from devir.files.kinds import kind_of
from devir.runtime.cuda import machines
from devir.runtime.errors import ArgumentError
from devir.runtime.loading import read_program
from devir.runtime.plan import default_entry

if TYPE_CHECKING:
    from devir.dialect.module import Module
    from devir.runtime.program import Program


class _Pairs(argparse.Action):
    """Collects KEY=VALUE. With `const=True`, a bare VALUE has the empty key."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, given: Any, flag: Any = None) -> None:
        key, equals, value = given.rpartition("=")
        pairs = getattr(options, self.dest) or {}
        if (not equals and not self.const) or key in pairs:
            parser.error(f"{flag} {given} is not valid; write {self.metavar}, once for each")
        setattr(options, self.dest, pairs | {key: value})


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="MLIR text or bytecode from any stage (- is standard input), a .pt2 or a .devir file",
    )
    parser.add_argument(
        "--weights", metavar="FILE", help="a safetensors file with the data of each devir.weight"
    )
    add_compile_arguments(parser)


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="where to compute, such as cpu or cuda:0")
    parser.add_argument(
        "--device-map",
        action=_Pairs,
        metavar="PATH=DEVICE",
        help="a submodule's device, such as encoder.layer.0=cuda:1; may be repeated",
    )
    parser.add_argument(
        "--memory-budget",
        action=_Pairs,
        metavar="GPU=AMOUNT",
        help="the most to hold on a GPU, such as cuda:0=2GiB; may be repeated",
    )
    parser.add_argument(
        "--quantize",
        action=_Pairs,
        const=True,
        metavar="[PATH=]PRECISION",
        help="bf16, int8, int4 or none, for the whole model or a submodule; may be repeated",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="(default: one for each available CPU)")
    parser.add_argument(
        "--target", metavar="LEVEL", help="a CPU level such as x86-64-v3 (default: this CPU's)"
    )
    parser.add_argument(
        "--gpu-target",
        metavar="ARCH",
        help="the oldest GPU to run on, such as sm_90 (default: sm_75 and sm_80)",
    )


def compile_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those that a saved program has settled."""
    names = "device", "device_map", "memory_budget", "target", "gpu_target", "quantize"
    return {name: getattr(options, name) for name in names}


def refuse_settled(options: argparse.Namespace, names: Iterable[str]) -> None:
    """`names` are the options that the file has settled."""
    for name in names:
        if getattr(options, name) is not None:
            raise ArgumentError(
                f"'{options.file}' already has its {name}; leave out --{name.replace('_', '-')}"
            )


def check_output(options: argparse.Namespace, output: str, what: str, flag: str) -> None:
    for source in filter(None, (options.file, options.weights)):
        if os.path.exists(source) and os.path.exists(output) and os.path.samefile(source, output):
            raise ArgumentError(f"{what} would replace its input '{source}'; give {flag} another file")


def add_entry_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entry", metavar="NAME", help="one of several entries (default: forward or main)")


def load_program(options: argparse.Namespace) -> Program:
    program, entry = _whole_program(options), getattr(options, "entry", None)
    if entry is None and "inputs" in options and default_entry(program.entries) is None:
        raise ArgumentError(
            f"the program has the entries {', '.join(program.entries)}; choose one with --entry"
        )
    return program if entry is None else program[entry]


def _whole_program(options: argparse.Namespace) -> Program:
    kind, compiling = kind_of(options.file), compile_options(options)
    refuse_settled(options, {"ir": (), "exported": ("weights",), "saved": ("weights", *compiling)}[kind])
    if kind == "saved":
        return read_program(options.file, None, options.threads)
    # Nothing is drawn over a terminal at which the program is being typed.
    with progress.showing(None if options.file == "-" and os.isatty(0) else sys.stderr):
        model = _read_module(options) if kind == "ir" else Path(options.file)
        return devir.compile(model, threads=options.threads, **compiling)


def _read_module(options: argparse.Namespace) -> Module:
    from devir.dialect.parse.names import name_arguments
    from devir.dialect.parse.reader import read_file
    from devir.ext.plugins import load_entry_points
    from devir.files.weights import read_weights

    load_entry_points()
    module = read_file(options.file)
    if options.weights:
        module.weights = read_weights(options.weights)
    name_arguments(module)
    return module


def note_emulation() -> bool:
    """Say so if the command has used emulated GPUs."""
    machine = machines.in_use()
    if is_emulated := machine is not None and machine.driver.is_emulated:
        print("note: the GPUs are emulated", file=sys.stderr)
    return is_emulated
