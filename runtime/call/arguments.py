"""Turns the values of a call into frame words, and checks them against the plan.

Reading happens on every call and does as little as it can. It gives each value a hashable signature, and
the checks run only for signatures that have not been seen before.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.interop.adapter import Reading, Signature
from devir.runtime.interop.libraries import adapter_for
from devir.runtime.memory.overlap import Place
from devir.runtime.plan import Argument
from devir.runtime.plan.words import to_word

# The message of an ArgumentError from a reader says what came; `mismatch` completes it.
Reader = Callable[[Any], Reading]


class Readers(dict[type, Reader]):
    """The reader of one argument for each type of value, chosen on first sight."""

    def __init__(self, argument: Argument) -> None:
        self.argument = argument

    def __missing__(self, cls: type) -> Reader:
        if self.argument.device is None:
            self[cls] = functools.partial(_read_scalar, self.argument.dtype)
        else:
            self[cls] = adapter_for(cls).read
        return self[cls]


@contextlib.contextmanager
def reading(argument: Argument) -> Iterator[None]:
    """Name the argument in what an adapter raises."""
    try:
        yield
    except ArgumentError as error:
        raise mismatch(argument, str(error)) from None


def place_of(argument: Argument, value: Any) -> Place:
    with reading(argument):
        return adapter_for(type(value)).place(value)


def _read_scalar(dtype: DType, value: Any) -> Reading:
    word = to_word(_scalar(dtype, value))
    return word, word, None


def _scalar(dtype: DType, value: Any) -> int | float:
    if isinstance(value, bool | np.bool_):
        if dtype is DType.bool:
            return int(value)
    elif dtype.is_integer and isinstance(value, int | numbers.Integral):
        bits = 8 * dtype.itemsize
        lowest = -(2 ** (bits - 1)) if dtype.is_signed else 0
        if not lowest <= int(value) < lowest + 2**bits:
            raise ArgumentError(f"an integer outside its range, {lowest} to {lowest + 2**bits - 1}")
        return int(value)
    elif dtype.is_float and isinstance(value, float | numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise ArgumentError("a number outside its range") from None
    raise ArgumentError(f"the {type(value).__name__} {reprlib.repr(value)}")


def check(argument: Argument, signature: Signature) -> None:
    """Raise unless a value with this signature may be passed as `argument`."""
    if argument.device is None:
        return
    _, device, dtype, shape = signature
    dtype = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    if dtype != argument.dtype.name:
        remedy = f"convert it to {argument.dtype}, or compile for {dtype}"
    elif len(shape) != len(argument.shape):
        remedy = f"pass a tensor of rank {len(argument.shape)}"
    elif any(wanted not in (None, size) for wanted, size in zip(argument.shape, shape, strict=True)):
        remedy = "pass that shape, or compile with dynamic sizes"
    elif device != str(argument.device):
        remedy = f"move it to {argument.device}"
    else:
        return
    raise mismatch(argument, f"{_describe(dtype, shape, device)}; {remedy}")


def expected(argument: Argument) -> str:
    if argument.device is None:
        return f"a Python scalar ({argument.dtype})"
    return _describe(argument.dtype, argument.shape, argument.device)


def mismatch(argument: Argument, came: str) -> ArgumentError:
    return ArgumentError(f"argument '{argument.name}': expected {expected(argument)}, got {came}")


def _describe(dtype: object, shape: tuple[int | None, ...], device: object) -> str:
    sizes = str(tuple(shape)).replace("None", "?")
    return f"a tensor of {dtype} with shape {sizes} on {device}"
