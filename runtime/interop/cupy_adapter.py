"""CuPy's arrays. CuPy is used only if the caller has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from devir.runtime.interop import dlpack
from devir.runtime.interop.adapter import Adapter, Allocation, DeviceSelector, Maker, Reading
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.interop.numpy_adapter import NUMPY
from devir.runtime.memory.overlap import Place
from devir.runtime.memory.storage import Recycler, out_of_memory
from devir.runtime.plan import GPU_ALIGNMENT


class CupyAdapter(Adapter):
    kind = "cupy"

    def owns(self, cls: type) -> bool:
        cupy = sys.modules.get("cupy")
        return cupy is not None and issubclass(cls, cupy.ndarray)

    def read(self, value: Any) -> Reading:
        if not value.flags.c_contiguous or value.data.ptr % GPU_ALIGNMENT:
            with value.device:
                value = value.copy(order="C")
        return (self, f"cuda:{value.device.id}", value.dtype, value.shape), value.data.ptr, value

    def place(self, value: Any) -> Place:
        return Place(value.data.ptr, value.shape, value.strides, value.dtype.itemsize)

    def elements(self, value: Any) -> Tensor:
        return self.shared(value)

    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        return NUMPY.host_maker(result, recycler)

    def capsule(self, value: Any) -> object:
        with value.device:  # CuPy orders us after the stream of its current device.
            return dlpack.capsule_of(value)

    def has_gpu_tensors(self) -> bool:
        return True

    def gpu_maker(self, result: Allocation, on_device: DeviceSelector) -> Maker:
        empty = sys.modules["cupy"].empty

        def make() -> tuple[Any, int]:
            try:
                with on_device(result.device.index or 0):  # Leaving CuPy's own `Device` may start cuda:0.
                    array = empty(result.shape, result.dtype.numpy)
            except MemoryError:
                raise out_of_memory(result.nbytes, result.device) from None
            return array, array.data.ptr

        return make

    def stream_finder(self, ordinal: int) -> Callable[[], int]:
        get_current_stream = sys.modules["cupy"].cuda.get_current_stream
        return lambda: get_current_stream(ordinal).ptr


CUPY = CupyAdapter()
