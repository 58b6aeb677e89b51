"""The command line of `devir-opt`, which follows LLVM's habits: one dash or two, and `--flag=false`."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence

from devir.console import Parser
from devir.dialect.parse.reader import available_dialects
from devir.ext.plugins import load_entry_points, load_file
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
    "load-pass-plugin": ("FILE", "a Python file that declares passes or ops with devir.ext; may be repeated"),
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
    "verify-roundtrip": (True, "check that the input reads back the same, from text and from bytecode"),
    "allow-unregistered-dialect": (True, "accept ops of unknown dialects"),
    "emit-bytecode": (True, "write bytecode instead of text"),
    "mlir-print-op-generic": (True, "print every op in the generic form"),
    "mlir-print-debuginfo": (True, "print locations"),
    "mlir-print-local-scope": (True, "print types and locations in place, without aliases"),
    "mlir-print-ir-before-all": (True, "print the IR to standard error before each pass"),
    "mlir-print-ir-after-all": (True, "print the IR to standard error after each pass"),
    "mlir-print-ir-after-change": (True, "print the IR after a pass only if the pass changed it"),
    "mlir-print-ir-after-failure": (True, "print the IR after a pass only if the pass failed"),
    "dump-pass-pipeline": (True, "print the passes that will run, as a pipeline, to standard error"),
    "mlir-timing": (True, "report the time of each pass to standard error"),
    "mlir-disable-threading": (True, "accepted for scripts' sake; passes always run on one thread"),
}
# Options that print something in place of reading any input.
_LISTINGS = {
    "list-passes": "list devir's passes and those of the plugins, with their options",
    "show-dialects": "list the dialects that the input may use",
}
_STABLE = "passes, with their options and defaults:"
_PLUGGED_IN = "passes of plugins:"
_INTERNAL = "internal passes, which may change between releases:"
_SHORT = {"-h": "--help", "-p": "--pass-pipeline"}


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """The options by name, and `passes` in the order of the command line. It loads the plugins."""
    parser = _parser()
    plain: list[str] = []
    # A pass may come from a plugin that is named after it.
    deferred: list[Callable[[], list[Pass]]] = []
    load_entry_points()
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
                deferred.append(functools.partial(parse_pipeline, given))
            elif name == "load-pass-plugin":
                load_file(given)
            plain.append(f"{_flag(name)}={given}")
        elif name in _SWITCHES:
            plain.append(f"--{name}={value if equals else _SWITCHES[name][0]}")
        elif name in (*_LISTINGS, "help", "version"):
            plain.append(f"--{name}")
        else:
            deferred.append(functools.partial(_passes_of_flag, parser, name, value))
    passes = [step for make in deferred for step in make()]
    parser.epilog = _list_of_passes()
    options = parser.parse_args(plain)
    options.passes = passes
    return options


def listing(options: argparse.Namespace) -> str | None:
    """What the options ask to have listed, if anything."""
    if options.show_dialects:
        return f"Available Dialects: {','.join(available_dialects())}"
    return _list_of_passes() if options.list_passes else None


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"


def _passes_of_flag(parser: Parser, name: str, options: str) -> list[Pass]:
    try:
        if re.fullmatch(r"[\w-]+", name):
            return [parse_flag(name, options)]
    except UnknownPass:
        pass
    known = map(_flag, [*_VALUES, *_SWITCHES, *_LISTINGS, *all_passes()])
    parser.error(f"unknown option or pass '{_flag(name)}'{suggestion(_flag(name), known)}")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).rstrip()


def _parser() -> Parser:
    parser = Parser(
        prog="devir-opt",
        usage="devir-opt [options] [passes] [FILE]",
        description="Reads MLIR text, bytecode or a .pt2 file, runs passes in order, and prints the result.",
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
    for name, doc in _LISTINGS.items():
        parser.add_argument(f"--{name}", action="store_true", help=doc)
    parser.set_defaults(o="-", verify_each=True, output_split_marker=SPLIT_MARKER)
    return parser


def boolean(text: str) -> bool:
    """Named for argparse's message: "invalid boolean value"."""
    return parse_bool(text)


def _list_of_passes() -> str:
    sections: dict[str, list[str]] = {_STABLE: [], _PLUGGED_IN: [], _INTERNAL: []}
    for name, declaration in all_passes().items():
        is_ours = declaration.__module__.startswith("devir.")
        lines = sections[_STABLE if declaration.stable else _INTERNAL if is_ours else _PLUGGED_IN]
        summary = inspect.cleandoc(declaration.__doc__ or "").partition("\n\n")[0]
        lines += [
            f"  --{name}",
            *textwrap.wrap(summary, 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
        lines += [
            f"      {key}={shown_default(field) or '...'}" for key, field in options_of(declaration).items()
        ]
    listed = ["\n".join([heading, *lines]) for heading, lines in sections.items() if lines]
    return "\n\n".join([*listed, "MLIR's own passes, such as --cse and --one-shot-bufferize, are flags too."])
