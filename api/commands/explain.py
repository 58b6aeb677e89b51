"""Show where a program runs, its peak memory, and why each copy exists.

It needs no GPU, and runs nothing. Sizes that may vary count at their examples.
"""

from __future__ import annotations

import argparse
import sys

from devir.commands._program import add_entry_argument, add_program_arguments, check_output, load_program
from devir.console import writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    add_entry_argument(parser)
    parser.add_argument(
        "--html", metavar="FILE", help="also write one self-contained page; - is standard output, alone"
    )


def run(options: argparse.Namespace) -> None:
    if options.html is not None:
        check_output(options, options.html, "the page", "--html")
    explanation = load_program(options).explain()
    if options.html is not None:
        with writing(options.html) as stream:
            stream.write(explanation._page().encode())
    if options.html != "-":
        encoding = sys.stdout.encoding or "utf-8"
        print(str(explanation).encode(encoding, "backslashreplace").decode(encoding))
