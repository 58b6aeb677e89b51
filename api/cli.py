"""The `devir` command. Each module of `devir.commands` is one of its subcommands."""

from __future__ import annotations

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Sequence

from devir import commands
from devir.console import Parser, exit_status


def main(arguments: Sequence[str] | None = None) -> int:
    def dispatch() -> int | None:
        options = _parser().parse_args(arguments)
        return options.command(options)

    return exit_status("devir", dispatch)


def _parser() -> Parser:
    parser = Parser(prog="devir", description="Compiles and runs tensor programs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"devir {importlib.metadata.version('devir')}")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        doc = module.__doc__ or ""
        subcommand = subcommands.add_parser(
            found.name.replace("_", "-"), help=doc.partition("\n")[0], description=doc, allow_abbrev=False
        )
        module.add_arguments(subcommand)
        subcommand.set_defaults(command=module.run)
    return parser
