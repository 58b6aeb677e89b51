"""From the files and numbers on the command line to a program's arguments."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from devir.commands._arrays import read_arrays
from devir.commands._program import add_entry_argument
from devir.runtime.call.arguments import mismatch
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Argument
from devir.runtime.tensor import tensor


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add_entry_argument(parser)
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="a .npy file or a number, in order or as NAME=INPUT; or a .npz file of inputs by name",
    )


def read_inputs(words: Sequence[str], arguments: Sequence[Argument]) -> list[Any]:
    """A value for each argument. Inputs without a name go, in order, to the arguments that none names."""
    names = [argument.name for argument in arguments]
    takes = f"the program takes ({', '.join(names)})"
    given: dict[int, Any] = {}
    unnamed = []
    for name, value in (entry for word in words for entry in _entries(word)):
        if name is None:
            unnamed.append(value)
            continue
        numbered = re.fullmatch(r"(?:arg|arr_)(\d{1,9})", name)
        position = names.index(name) if name in names else int(numbered[1]) if numbered else len(names)
        if position >= len(names):
            raise ArgumentError(f"there is no argument '{name}'; {takes}")
        if position in given:
            raise ArgumentError(f"argument '{names[position]}' is given twice")
        given[position] = value
    free = [position for position in range(len(names)) if position not in given]
    if len(unnamed) != len(free):
        missing = f"argument '{names[free[len(unnamed)]]}' is missing: " if len(unnamed) < len(free) else ""
        raise ArgumentError(
            f"{missing}expected {len(names)} inputs, got {len(given) + len(unnamed)}; {takes}"
        )
    given.update(zip(free, unnamed, strict=True))
    return [for_argument(given[position], argument) for position, argument in enumerate(arguments)]


def _entries(word: str) -> Iterator[tuple[str | None, Any]]:
    name, equals, text = word.partition("=")
    if not equals or os.path.exists(word):
        name, text = "", word
    value: Any = _number(text)
    if value is None:
        value = read_arrays(text)
    if not isinstance(value, dict):
        yield name or None, value
    elif not name:
        yield from value.items()
    elif name in value or len(value) == 1:
        yield name, value.get(name, next(iter(value.values())))
    else:
        raise ArgumentError(f"'{text}' has no array '{name}'; it has ({', '.join(value)})")


def _number(text: str) -> bool | int | float | None:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower())


def for_argument(value: Any, argument: Argument) -> Any:
    """The program itself rejects a wrong dtype or shape."""
    if argument.device is None:
        return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
    if not isinstance(value, np.ndarray):
        value = _rank_0(value, argument)
    elif argument.dtype is DType.bfloat16:
        value = _bfloat16(value, argument)
    return value if argument.device.is_cpu else tensor(value, argument.device)


def _rank_0(number: bool | int | float, argument: Argument) -> Any:
    dtype = argument.dtype
    kinds = (int, float) if dtype.is_float else (int,) if dtype.is_integer else (bool,)
    if not argument.shape and type(number) in kinds:
        with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
            return np.array(float(number) if dtype.is_float else number, dtype.numpy)
    raise mismatch(argument, f"the number {number}")


def _bfloat16(array: Any, argument: Argument) -> Any:
    if array.dtype == np.dtype("V2"):  # how `numpy.save` writes ml_dtypes' bfloat16
        return array.view(argument.dtype.numpy)
    if array.dtype.name != "float32":
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(np.float32).astype(argument.dtype.numpy)
    if not np.array_equal(rounded.astype(np.float32), array, equal_nan=True):
        raise mismatch(argument, "float32 values that bfloat16 cannot hold; round them first")
    return rounded
