"""The Python side of `devir/shim.h`."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devir.runtime.interop.devir_tensor import Tensor


class TensorStruct(ctypes.Structure):
    """`DevirTensor`, field for field."""

    _fields_ = (
        ("storage", ctypes.c_void_p),
        ("storage_size", ctypes.c_int64),
        ("storage_offset", ctypes.c_int64),
        ("dim", ctypes.c_int64),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("dtype", ctypes.c_int32),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
    )

    @staticmethod
    def of(tensor: Tensor) -> TensorStruct:
        sizes = ctypes.c_int64 * len(tensor.shape)
        return TensorStruct(
            storage=tensor.storage.address,
            storage_size=tensor.storage_size,
            storage_offset=tensor.storage_offset,
            dim=len(tensor.shape),
            sizes=sizes(*tensor.shape),
            strides=sizes(*tensor.strides),
            dtype=tensor.dtype.value,
            device_type=tensor.device.type.value,
            device_index=tensor.device.index,
        )

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


def get_include() -> str:
    """The folder that holds `devir/shim.h`, for a C compiler's `-I`."""
    return str(Path(__file__).parents[1] / "include")
