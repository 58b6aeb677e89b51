"""Compile a program and run it once.

Without -o the results are printed.
"""

from __future__ import annotations

import argparse

import numpy as np

from devir.commands._arrays import check_outputs, write_arrays
from devir.commands._inputs import add_input_arguments, read_inputs
from devir.commands._program import add_program_arguments, load_program, note_emulation
from devir.runtime.tensor import Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="a .npy file, once for each result; or one .npz file for all, as arr_0, arr_1 and so on, and "
        "under their names if they have any",
    )


def run(options: argparse.Namespace) -> None:
    loaded = load_program(options)
    program, names = loaded._flat(), list(loaded.convention.result.names())
    count = len(program.plan.results)
    check_outputs(options.output, count)
    returned = program(*read_inputs(options.inputs, program.plan.arguments))
    note_emulation()
    results = [returned] if count == 1 else returned or []
    arrays = [np.asarray(result.to("cpu") if isinstance(result, Tensor) else result) for result in results]
    if options.output:
        write_arrays(options.output, arrays, names)
        return
    for position, (array, result) in enumerate(zip(arrays, program.plan.results, strict=True)):
        kind = f"{list(array.shape)} on {result.device}" if result.device else " scalar"
        name = f" ({names[position]})" if names[position] else ""
        print(f"result {position}{name}: {result.dtype}{kind}\n{array}")
