"""Turns the values of a call into frame words, and checks them against the plan.

Reading happens on every call and does as little as it can. It gives each value a hashable signature, and
the checks run only for signatures that have not been seen before.
"""

from __future__ import annotations

import functools
import numbers
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.words import to_word
from devir.runtime.interop.dlpack import from_dlpack
from devir.runtime.interop.foreign import (
    DATA_POINTERS,
    is_cupy_type,
    is_torch_type,
    plain_array,
    torch_address,
)
from devir.runtime.plan import GPU_ALIGNMENT, Argument
from devir.runtime.tensor import Tensor, tensor

# A tensor's signature is (kind, device name, dtype, shape). A scalar's is its word, which unlike its value
# tells -0.0 from 0.0 and equals itself for NaN.
Signature = Any
# Gives the signature, the word, and an object that must live until the call ends. The message of an
# ArgumentError from a reader says what came; `mismatch` completes it.
Reader = Callable[[Any], tuple[Signature, int, object]]


class Readers(dict[type, Reader]):
    """The reader of one argument for each type of value, chosen on first sight."""

    def __init__(self, argument: Argument) -> None:
        self.argument = argument

    def __missing__(self, cls: type) -> Reader:
        reader: Reader
        if self.argument.device is None:
            reader = functools.partial(_read_scalar, self.argument.dtype)
        elif cls is np.ndarray:
            reader = _read_array
        elif issubclass(cls, np.ndarray | np.generic):
            reader = _read_array_like
        elif issubclass(cls, Tensor):
            reader = _read_tensor
        elif is_torch_type(cls):
            reader = _read_torch
        elif is_cupy_type(cls):
            reader = _read_cupy
        elif hasattr(cls, "__dlpack__"):
            reader = _read_dlpack
        else:
            raise ArgumentError(
                f"a value of type {cls.__name__}; pass a NumPy, PyTorch, CuPy or devir tensor"
            )
        self[cls] = reader
        return reader


def _read_array(array: NDArray[Any]) -> tuple[Signature, int, object]:
    dtype, flags = array.dtype, array.flags
    if not (flags.c_contiguous and flags.aligned and dtype.isnative):
        array = array.astype(dtype.newbyteorder("="), order="C")
    return ("numpy", "cpu", dtype, array.shape), DATA_POINTERS[id(array) >> 3], array


def _read_array_like(value: Any) -> tuple[Signature, int, object]:
    return _read_array(plain_array(value))


def _read_tensor(value: Tensor) -> tuple[Signature, int, object]:
    value.storage.check_current()
    if not value.is_dense or value.address % (value.dtype.itemsize if value.device.is_cpu else GPU_ALIGNMENT):
        value = tensor(value, value.device)
    return ("devir", str(value.device), value.dtype, value.shape), value.address, value


def _read_dlpack(value: Any) -> tuple[Signature, int, object]:
    return _read_tensor(from_dlpack(value))


def _read_cupy(value: Any) -> tuple[Signature, int, object]:
    if not value.flags.c_contiguous or value.data.ptr % GPU_ALIGNMENT:
        with value.device:
            value = value.copy(order="C")
    return ("cupy", f"cuda:{value.device.id}", value.dtype, value.shape), value.data.ptr, value


def _read_torch(value: Any) -> tuple[Signature, int, object]:
    address, dtype, is_cpu = torch_address(value), value.dtype, value.is_cpu
    # The conjugate bit is only ever set on complex tensors, which are refused for their dtype.
    if not value.is_contiguous() or value.is_neg() or address % (dtype.itemsize if is_cpu else GPU_ALIGNMENT):
        try:
            value = value.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
        except RuntimeError as error:
            raise ArgumentError(f"a tensor that PyTorch could not copy to dense memory ({error})") from None
        address = value.data_ptr()
    return ("torch", "cpu" if is_cpu else str(value.device), dtype, value.shape), address, value


def _read_scalar(dtype: DType, value: Any) -> tuple[Signature, int, object]:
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
