"""The `devir-opt` command. Nothing here is public."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from devir.console import exit_status
from devir.opt.driver import Driver
from devir.opt.options import parse_options


def main(arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments
    return exit_status("devir-opt", lambda: Driver(parse_options(given)).run())
