"""The streams and the memory of the library whose tensors a call was given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from devir.runtime.call.results import Maker
from devir.runtime.cuda.driver.interface import DEFAULT_STREAM, Driver
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.memory import layout
from devir.runtime.memory.storage import out_of_memory


def has_gpu_tensors(kind: str) -> bool:
    """Whether this kind of tensor is of a library that has GPU tensors and streams of its own."""
    if kind == "torch":
        return "torch" in sys.modules and sys.modules["torch"].cuda.is_available()
    return kind == "cupy"


def stream_finder(kind: str, ordinal: int) -> Callable[[], int]:
    """Gives the stream in which that library is now working on a device."""
    if kind == "torch":
        current_stream = sys.modules["torch"].cuda.current_stream
        return lambda: current_stream(ordinal).cuda_stream
    if kind == "cupy":
        get_current_stream = sys.modules["cupy"].cuda.get_current_stream
        return lambda: get_current_stream(ordinal).ptr
    return lambda: DEFAULT_STREAM


def maker(
    driver: Driver, kind: str, dtype: DType, shape: tuple[int, ...], device: Device, nbytes: int
) -> Maker:
    """Results come from the library's own pool, which alone knows when its streams are done with them."""
    layout.check_shape(shape, dtype.itemsize)
    library = sys.modules[kind]

    def torch_tensor() -> tuple[Any, int]:
        try:
            tensor = library.empty(shape, dtype=getattr(library, dtype.name), device=name)
        except library.OutOfMemoryError:
            raise out_of_memory(nbytes, device) from None
        return tensor, tensor.data_ptr()

    def cupy_array() -> tuple[Any, int]:
        try:
            with driver.on(device.index or 0):  # Leaving CuPy's own `Device` may start cuda:0.
                array = library.empty(shape, dtype.numpy)
        except MemoryError:
            raise out_of_memory(nbytes, device) from None
        return array, array.data.ptr

    name = str(device)
    return torch_tensor if kind == "torch" else cupy_array
