"""devir's own tensors, and those of any other library that speaks DLPack."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from devir.runtime.device import CPU
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Reading
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.interop.numpy_adapter import plain_array
from devir.runtime.memory import layout
from devir.runtime.memory.overlap import Place
from devir.runtime.memory.storage import Recycler, copy_bytes
from devir.runtime.plan import GPU_ALIGNMENT


class DevirAdapter(Adapter):
    kind = "devir"

    def owns(self, cls: type) -> bool:
        return hasattr(cls, "__dlpack__")

    def shared(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else super().shared(value)

    def read(self, value: Any) -> Reading:
        view = self.shared(value)
        view.storage.check_current()
        if not view.is_dense or view.address % (view.dtype.itemsize if view.device.is_cpu else GPU_ALIGNMENT):
            view = view.dense_copy()
        return (self, str(view.device), view.dtype, view.shape), view.address, view

    def place(self, value: Any) -> Place:
        view = self.shared(value)
        size = view.dtype.itemsize
        strides = [stride * size for stride in view.strides]
        return Place(view.address, view.shape, strides, size, not view.storage.readonly)

    def elements(self, value: Any) -> Tensor | NDArray[Any]:
        return value if isinstance(value, Tensor) else plain_array(value)

    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        """It serves on every device."""
        dtype, shape, device, nbytes = result
        strides = layout.dense_strides(shape)

        def make() -> tuple[Any, int]:
            storage = recycler.lend(nbytes, device)
            return Tensor(storage, dtype, shape, strides), storage.address

        return make

    def copy(self, value: Any) -> Any:
        return self.shared(value).dense_copy()

    def write_back(self, value: Any, dense: Any) -> None:
        view = self.shared(value)
        on_host = view.numpy()
        on_host[...] = dense.numpy()
        if not view.device.is_cpu:
            # A device can gather but not scatter, so all that the view spans passes through the host.
            start, nbytes = layout.StridedView(view.shape, view.strides, view.dtype.itemsize).span()
            copy_bytes(view.address + start, view.device, on_host.ctypes.data + start, CPU, nbytes)


DEVIR = DevirAdapter()
