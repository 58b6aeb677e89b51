"""The memory of other libraries' tensors. PyTorch and CuPy are used only if the caller has imported them."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError

# NumPy's ABI puts an array's data pointer right after the object header, so the pointer of `array` is
# `DATA_POINTERS[id(array) >> 3]`. That takes a twentieth of the time of `array.ctypes.data`.
DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def is_torch_type(cls: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(cls, torch.Tensor)


def is_cupy_type(cls: type) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and issubclass(cls, cupy.ndarray)


def torch_address(tensor: Any) -> int:
    """The address of a PyTorch tensor's first element, or 0 for an empty one."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if tensor.is_nested or (not address and tensor.numel()):
        raise ArgumentError(
            "a PyTorch tensor that has no strided memory of its own (it is sparse, nested, meta, fake or "
            "wrapped); convert it to a plain tensor"
        )
    return address


def to_torch(array: NDArray[Any]) -> Any:
    """A PyTorch tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, told without importing ml_dtypes
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def plain_array(value: Any) -> NDArray[Any]:
    # By name, since `np.ma` is imported on first use.
    if any(cls.__name__ == "MaskedArray" for cls in type(value).__mro__):
        raise ArgumentError("a masked array, whose mask devir would ignore; use its .filled()")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"a {type(value).__name__} that is not an array of numbers ({error})") from None


def host_array(value: Any) -> NDArray[Any]:
    """The elements of any tensor or nested list, which may or may not share its memory."""
    try:
        if not is_torch_type(type(value)):
            return plain_array(value)
        torch_address(value)
    except ArgumentError as error:
        raise ArgumentError(f"cannot make a tensor from {error}") from None
    if DType.of(value.dtype) is DType.bfloat16:
        bits = value.detach().resolve_neg().view(sys.modules["torch"].int16)
        return bits.numpy(force=True).view(DType.bfloat16.numpy)
    return value.numpy(force=True)
