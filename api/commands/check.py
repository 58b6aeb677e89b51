"""Run a PyTorch program on pretend GPUs, and report its device bugs.

The status is 1 if there are errors, and otherwise the program's own. '# devir: ignore' silences a line.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator

from devir.console import flush_stdout
from devir.runtime.errors import ArgumentError, install_hint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "devir check [--count N] [--json] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--count", type=int, default=2, metavar="N", help="the number of GPUs (default: 2)")
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON, and the program's output to stderr"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    command = [*(options.module or ()), *options.script]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        raise ArgumentError("name a script, or a module with -m; see 'devir check --help'")
    if not is_module and not os.path.exists(command[0]):
        raise ArgumentError(f"there is no file '{command[0]}'; name a Python script, or a module with -m")
    if importlib.util.find_spec("torch") is None:
        raise ArgumentError(f"checking a program needs PyTorch; {install_hint('torch')}")
    from devir.frontend.check.script import check_script

    with _output_to_stderr() if options.json else contextlib.nullcontext():
        report, status = check_script(command[0], command[1:], is_module, options.count)
    if options.json:
        errors, warnings = ([each.as_json() for each in found] for found in (report.errors, report.warnings))
        with open(1, "w", closefd=False) as stdout:  # The script may have closed or replaced Python's.
            print(
                json.dumps({"errors": errors, "warnings": warnings, "status": status}, indent=2), file=stdout
            )
    else:
        flush_stdout()
        print(report, file=sys.stderr)
    return 1 if report.errors else status


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """By file descriptor, so that it holds for native code and child processes too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        flush_stdout()
        os.dup2(saved, 1)
        os.close(saved)
