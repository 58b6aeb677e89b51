"""NumPy's arrays and scalars."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from devir.runtime.errors import ArgumentError
from devir.runtime.interop import dlpack
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Reading
from devir.runtime.memory.overlap import Place
from devir.runtime.memory.storage import Recycler

# From this size up, malloc returns freed memory to the system and every new result would page-fault.
# Below it, a library's own allocation is the quickest there is.
RECYCLED_BYTES = 128 << 10

# NumPy's ABI puts an array's data pointer right after the object header, so the pointer of `array` is
# `_DATA_POINTERS[id(array) >> 3]`. That takes a twentieth of the time of `array.ctypes.data`.
_DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def _check_data_pointers() -> None:
    array = np.empty(2)[1:]
    if _DATA_POINTERS[id(array) >> 3] != array.ctypes.data:
        raise ImportError(
            f"devir cannot find the memory of NumPy {np.__version__}'s arrays; use NumPy 2 on 64-bit CPython"
        )


_check_data_pointers()


def plain_array(value: Any) -> NDArray[Any]:
    # By name, since `np.ma` is imported on first use.
    if any(cls.__name__ == "MaskedArray" for cls in type(value).__mro__):
        raise ArgumentError("a masked array, whose mask devir would ignore; use its .filled()")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"a {type(value).__name__} that is not an array of numbers ({error})") from None


class NumpyAdapter(Adapter):
    kind = "numpy"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic)

    def read(self, value: Any) -> Reading:
        array = value if type(value) is ndarray else plain_array(value)
        dtype, flags = array.dtype, array.flags
        if not (flags.c_contiguous and flags.aligned and dtype.isnative):
            array = array.astype(dtype.newbyteorder("="), order="C")
        return (self, "cpu", dtype, array.shape), _DATA_POINTERS[id(array) >> 3], array

    def place(self, value: Any) -> Place:
        array = np.asarray(value)
        is_writable = isinstance(value, np.ndarray) and array.flags.writeable
        return Place(array.ctypes.data, array.shape, array.strides, array.itemsize, is_writable)

    def elements(self, value: Any) -> NDArray[Any]:
        return plain_array(value)

    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        dtype, shape, device, nbytes = result.dtype.numpy, *result[1:]

        def small_array() -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array, _DATA_POINTERS[id(array) >> 3]

        def large_array() -> tuple[Any, int]:
            storage = recycler.lend(nbytes, device)
            return np.ndarray(shape, dtype, storage.bytes()), storage.address

        return small_array if math.prod(shape) * dtype.itemsize == nbytes < RECYCLED_BYTES else large_array

    def capsule(self, value: Any) -> object:
        array = plain_array(value)
        if array.dtype.name == "bfloat16":
            return dlpack.as_bfloat16(dlpack.capsule_of(array.view(np.uint16)))
        return dlpack.capsule_of(value)


NUMPY = NumpyAdapter()
