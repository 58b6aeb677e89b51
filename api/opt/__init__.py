"""The `devir-opt` command. Nothing here is public."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from devir.console import exit_status
from devir.opt.driver import Driver
from devir.opt.options import listing, parse_options


def main(arguments: Sequence[str] | None = None) -> int:
    given = sys.argv[1:] if arguments is None else arguments
    return exit_status("devir-opt", lambda: _run(given))


def _run(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    if (listed := listing(options)) is None:
        return Driver(options).run()
    print(listed)
    return 0
