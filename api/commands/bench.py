"""Time a program's calls.

Without inputs, floats are random and integers and booleans are ones; --size sets the sizes that may vary.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devir.commands._inputs import add_input_arguments, for_argument, read_inputs
from devir.commands._program import add_program_arguments, load_program, note_emulation
from devir.runtime.errors import ArgumentError
from devir.runtime.memory.layout import check_shape
from devir.runtime.plan import Argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="[NAME=]N,...",
        help="the sizes that may vary, in order, of one made-up input or of all others",
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to go on calling (default: 1)")
    parser.add_argument("--calls", type=int, metavar="N", help="make this many calls instead")
    parser.add_argument("--profile", action="store_true", help="add the time of each kernel")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with times in seconds")


def run(options: argparse.Namespace) -> None:
    if not 0 < options.seconds < math.inf or (options.calls is not None and options.calls < 1):
        raise ArgumentError("--seconds and --calls must be finite and more than 0")
    if options.inputs and options.size:
        raise ArgumentError("--size is for made-up inputs; leave it out, or give no inputs")
    sizes = dict(map(_sizes, options.size))
    program = load_program(options)._flat()
    arguments = program.plan.arguments
    values = read_inputs(options.inputs, arguments) if options.inputs else _made_up(arguments, sizes)

    def call() -> None:
        program(*values)

    (first,) = _times(call, 1, 0)
    _times(call, options.calls and -(-options.calls // 10), options.seconds / 10)  # to warm up
    times = _times(call, options.calls, options.seconds)
    low, median, high = np.quantile(times, [0, 0.5, 0.9]).tolist()
    figures = {"median": median, "least": low, "p90": high, "first": first}
    counts = {"calls": len(times), "threads": program.threads}
    if note_emulation():
        counts["emulated"] = True
    profile = program.profile(*values) if options.profile else None
    if options.json:
        kernels = {"kernels": [vars(each) for each in profile.kernels]} if profile else {}
        print(json.dumps(figures | counts | kernels))
        return
    print(*(f"{name}: {seconds * 1e3:.4f} ms" for name, seconds in figures.items()), sep="\n")
    print(*(f"{name}: {count}" for name, count in counts.items()), sep="\n")
    if profile:
        print(f"\n{profile}")


def _times(call: Callable[[], None], calls: int | None, seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if len(times) == calls or (calls is None and start + times[-1] >= deadline):
            return times


def _sizes(word: str) -> tuple[str, list[int]]:
    name, _, numbers = word.rpartition("=")
    if not re.fullmatch(r"[0-9]{1,18}([,x][0-9]{1,18})*", numbers):
        raise ArgumentError(f"--size {word} is not valid; write it like --size 1,128 or --size x=1,128")
    return name, [int(number) for number in re.split("[,x]", numbers)]


def _made_up(arguments: Sequence[Argument], sizes: dict[str, list[int]]) -> list[Any]:
    names = [argument.name for argument in arguments]
    if unknown := sizes.keys() - {"", *names}:
        raise ArgumentError(f"there is no argument '{min(unknown)}'; the program takes ({', '.join(names)})")
    random, values = np.random.default_rng(0), []
    for argument in arguments:
        given, count = sizes.get(argument.name, sizes.get("", [])), argument.shape.count(None)
        if len(given) < count or (argument.name in sizes and len(given) > count):
            raise ArgumentError(
                f"argument '{argument.name}' has {count} size{'s' * (count != 1)} that may vary; "
                f"give inputs, or --size {argument.name}={','.join('N' * count)}"
            )
        remaining = iter(given)
        shape = tuple(next(remaining) if size is None else size for size in argument.shape)
        check_shape(shape, 8)
        data = random.standard_normal(shape) if argument.dtype.is_float else np.ones(shape, bool)
        values.append(for_argument(np.asarray(data, argument.dtype.numpy), argument))
    return values
