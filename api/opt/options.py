"""The command line of `devir-opt`, which follows LLVM's habits: one dash or two, and `--flag=false`."""

from __future__ import annotations

import argparse
import importlib.metadata
import inspect
import re
import textwrap
from collections.abc import Sequence

from devir.console import Parser
from devir.lowering.framework.options import (
    UnknownPass,
    options_of,
    parse_bool,
    parse_flag,
    parse_pipeline,
    shown_default,
    suggestion,
)
from devir.lowering.framework.passes import Pass, all_passes

SPLIT_MARKER = "// -----"

# Options that take a value, after `=` or as the next word.
_VALUES = {
    "o": ("FILE", "where to write; the file is replaced only on success (default: standard output)"),
    "pass-pipeline": ("TEXT", "passes as in 'builtin.module(func.func(cse),assign-devices{objective=time})'"),
    "weights": ("FILE", "a safetensors file with the data that devir.weight refers to"),
    "output-weights": ("FILE", "write the weights, as the passes leave them, to a safetensors file"),
    "output-split-marker": ("TEXT", f"what to print between the chunks (default: {SPLIT_MARKER})"),
    "mlir-print-ir-before": ("PASSES", "print the IR to standard error before these passes"),
    "mlir-print-ir-after": ("PASSES", "print the IR to standard error after these passes"),
    "mlir-elide-elementsattrs-if-larger": ("N", "leave out constants of more than N elements"),
}
# Options that may stand alone, with the value that they then have.
_SWITCHES: dict[str, tuple[str | bool, str]] = {
    "split-input-file": (
        SPLIT_MARKER,
        f"treat each chunk between '{SPLIT_MARKER}' lines (or =MARKER) on its own",
    ),
    "verify-diagnostics": (
        "all",
        "check diagnostics against expected-* comments; =only-expected allows others",
    ),
    "verify-each": (True, "verify the IR after each pass (the default; =false turns it off)"),
    "allow-unregistered-dialect": (True, "accept ops of unknown dialects"),
    "emit-bytecode": (True, "write bytecode instead of text"),
    "mlir-print-op-generic": (True, "print every op in the generic form"),
    "mlir-print-debuginfo": (True, "print locations"),
    "mlir-print-local-scope": (True, "print types and locations in place, without aliases"),
    "mlir-print-ir-before-all": (True, "print the IR to standard error before each pass"),
    "mlir-print-ir-after-all": (True, "print the IR to standard error after each pass"),
    "mlir-timing": (True, "report the time of each pass to standard error"),
    "mlir-disable-threading": (True, "accepted for scripts' sake; passes always run on one thread"),
}
_SHORT = {"-h": "--help", "-p": "--pass-pipeline"}


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """The options by name, and `passes` in the order of the command line."""
    parser = _parser()
    plain: list[str] = []
    passes: list[Pass] = []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        name = _SHORT.get(flag, flag).lstrip("-")
        if word == "--":
            plain += [word, *words]
        elif not word.startswith("-") or word == "-":
            plain.append(word)
        elif name in _VALUES:
            given = value if equals else next(words, None)
            if given is None:
                parser.error(f"option '{flag}' needs a value")
            if name == "pass-pipeline":
                passes += parse_pipeline(given)
            plain.append(f"{_flag(name)}={given}")
        elif name in _SWITCHES:
            plain.append(f"--{name}={value if equals else _SWITCHES[name][0]}")
        elif name in ("help", "version"):
            plain.append(f"--{name}")
        else:
            passes.append(_pass(parser, name, value))
    options = parser.parse_args(plain)
    options.passes = passes
    return options


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"


def _pass(parser: Parser, name: str, options: str) -> Pass:
    try:
        if re.fullmatch(r"[\w-]+", name):
            return parse_flag(name, options)
    except UnknownPass:
        pass
    known = map(_flag, [*_VALUES, *_SWITCHES, *all_passes()])
    parser.error(f"unknown option or pass '{_flag(name)}'{suggestion(_flag(name), known)}")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).rstrip()


def _parser() -> Parser:
    parser = Parser(
        prog="devir-opt",
        usage="devir-opt [options] [passes] [FILE]",
        description="Reads MLIR text or bytecode, runs passes in the order given, and prints the result.",
        epilog=_list_of_passes(),
        formatter_class=_Help,
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", metavar="FILE", help="(default: standard input)")
    parser.add_argument("--version", action="version", version=f"devir {importlib.metadata.version('devir')}")
    for name, (metavar, doc) in _VALUES.items():
        parser.add_argument(_flag(name), metavar=metavar, help=doc, type=int if metavar == "N" else str)
    for name, (alone, doc) in _SWITCHES.items():
        choices = ("all", "only-expected") if name == "verify-diagnostics" else None
        parser.add_argument(
            f"--{name}", metavar="", help=doc, type=boolean if alone is True else str, choices=choices
        )
    parser.set_defaults(o="-", verify_each=True, output_split_marker=SPLIT_MARKER)
    return parser


def boolean(text: str) -> bool:
    """Named for argparse's message: "invalid boolean value"."""
    return parse_bool(text)


def _list_of_passes() -> str:
    lines = []
    for stable, heading in (
        (True, "passes, with their options and defaults:"),
        (False, "internal passes, which may change between releases:"),
    ):
        lines.append(heading)
        for name, declaration in all_passes().items():
            if declaration.stable == stable:
                summary = (inspect.getdoc(declaration) or "").partition("\n\n")[0]
                lines += [
                    f"  --{name}",
                    *textwrap.wrap(summary, 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
                ]
                lines += [
                    f"      {key}={shown_default(field) or '...'}"
                    for key, field in options_of(declaration).items()
                ]
        lines.append("")
    return "\n".join([*lines, "MLIR's own passes, such as --cse and --canonicalize, are flags too."])
