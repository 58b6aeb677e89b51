"""The `devir` command. Each module of `devir.commands` is one of its subcommands."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Sequence

from devir import __version__, commands
from devir.console import Parser, exit_status
from devir.runtime.errors import explaining_small_install


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status("devir", lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


@explaining_small_install()
def _dispatch(arguments: Sequence[str]) -> int | None:
    modules = {
        found.name.replace("_", "-"): importlib.import_module(f"{commands.__name__}.{found.name}")
        for found in pkgutil.iter_modules(commands.__path__)
        if not found.name.startswith("_")
    }
    parser = Parser(prog="devir", description="Compiles and runs tensor programs.")
    parser.add_argument("--version", action="version", version=f"devir {__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in modules.items():
        choices.add_parser(name, help=(module.__doc__ or "").partition("\n")[0])
    # The rest is parsed apart, since argparse's subcommands do not let options stand between files.
    name = parser.parse_args(arguments[:1]).command
    subcommand = Parser(prog=f"devir {name}", description=modules[name].__doc__, allow_abbrev=False)
    modules[name].add_arguments(subcommand)
    # What follows the script that `check` runs is that script's own.
    parse = subcommand.parse_args if name == "check" else subcommand.parse_intermixed_args
    return modules[name].run(parse(arguments[1:]))
