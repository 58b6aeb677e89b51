"""Fresh memory for a call's results, as the kind of tensor that the caller uses."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import Error
from devir.runtime.interop.foreign import DATA_POINTERS, to_torch
from devir.runtime.memory import layout
from devir.runtime.memory.storage import Recycler
from devir.runtime.tensor import Tensor

KINDS = ("numpy", "torch", "devir")

# From this size up, malloc returns freed memory to the system and every new result would page-fault.
# Below it, NumPy's own allocation is the quickest there is.
RECYCLED_BYTES = 128 << 10

# Gives a new uninitialized tensor and its address.
Maker = Callable[[], tuple[Any, int]]


def maker(
    kind: str, dtype: DType, shape: tuple[int, ...], device: Device, nbytes: int, recycler: Recycler
) -> Maker:
    """A result that is not in host memory is a devir tensor. One that is, for a CuPy caller, is NumPy's."""
    layout.check_shape(shape, dtype.itemsize)
    numpy_dtype, strides = dtype.numpy, layout.dense_strides(shape)

    def devir_tensor() -> tuple[Any, int]:
        storage = recycler.lend(nbytes, device)
        return Tensor(storage, dtype, shape, strides), storage.address

    def small_array() -> tuple[Any, int]:
        array = np.empty(shape, numpy_dtype)
        return array, DATA_POINTERS[id(array) >> 3]

    def large_array() -> tuple[Any, int]:
        storage = recycler.lend(nbytes, device)
        return np.ndarray(shape, numpy_dtype, storage.bytes()), storage.address

    def torch_tensor() -> tuple[Any, int]:
        array, address = make_array()
        return to_torch(array), address

    if kind == "devir" or not device.is_cpu:
        return devir_tensor
    make_array = small_array if math.prod(shape) * dtype.itemsize == nbytes < RECYCLED_BYTES else large_array
    if kind in ("numpy", "cupy"):
        return make_array
    _require_torch()
    return torch_tensor


def _require_torch() -> None:
    if "torch" not in sys.modules:
        raise Error("this program returns PyTorch tensors; import torch before calling it")
