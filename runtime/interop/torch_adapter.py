"""PyTorch's tensors. PyTorch is used only if the caller has imported it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.interop import dlpack
from devir.runtime.interop.adapter import Adapter, Allocation, DeviceSelector, Maker, Reading
from devir.runtime.interop.numpy_adapter import NUMPY
from devir.runtime.memory.overlap import Place
from devir.runtime.memory.storage import Recycler, out_of_memory
from devir.runtime.plan import GPU_ALIGNMENT


def _address(tensor: Any) -> int:
    """Of the first element, or 0 for an empty tensor."""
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


class TorchAdapter(Adapter):
    kind = "torch"

    def owns(self, cls: type) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and issubclass(cls, torch.Tensor)

    def read(self, value: Any) -> Reading:
        address, dtype, is_cpu = _address(value), value.dtype, value.is_cpu
        alignment = dtype.itemsize if is_cpu else GPU_ALIGNMENT
        # The conjugate bit is only ever set on complex tensors, which are refused for their dtype.
        if not value.is_contiguous() or value.is_neg() or address % alignment:
            try:
                value = value.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
            except RuntimeError as error:
                raise ArgumentError(
                    f"a tensor that PyTorch could not copy to dense memory ({error})"
                ) from None
            address = value.data_ptr()
        return (self, "cpu" if is_cpu else str(value.device), dtype, value.shape), address, value

    def place(self, value: Any) -> Place:
        address, size = _address(value), value.element_size()
        return Place(address, value.shape, [stride * size for stride in value.stride()], size)

    def elements(self, value: Any) -> NDArray[Any]:
        _address(value)
        DType.of(value.dtype)
        # After `.numpy()`, PyTorch would never again resize the user's tensor.
        return self.shared(value.detach().resolve_neg().cpu()).numpy()

    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        if "torch" not in sys.modules:
            raise Error("this program returns PyTorch tensors; import torch before calling it")
        make_array = NUMPY.host_maker(result, recycler)

        def make() -> tuple[Any, int]:
            array, address = make_array()
            return to_torch(array), address

        return make

    def copy(self, value: Any) -> Any:
        return value.detach().clone()

    def write_back(self, value: Any, dense: Any) -> None:
        with sys.modules["torch"].inference_mode():
            value.copy_(dense)

    def mark_written(self, value: Any) -> None:
        # Autograd then notices if it had saved the tensor.
        sys.modules["torch"].autograd.graph.increment_version(value)

    def capsule(self, value: Any) -> object:
        if value.is_neg():  # PyTorch would export the memory, without the sign.
            raise BufferError("its negation is still pending")
        # PyTorch exports only from its current device.
        with sys.modules["torch"].cuda.device(value.device) if value.is_cuda else contextlib.nullcontext():
            return dlpack.capsule_of(value.detach())

    def has_gpu_tensors(self) -> bool:
        return "torch" in sys.modules and sys.modules["torch"].cuda.is_available()

    def gpu_maker(self, result: Allocation, on_device: DeviceSelector) -> Maker:
        torch = sys.modules["torch"]
        shape, dtype, device = result.shape, getattr(torch, result.dtype.name), str(result.device)

        def make() -> tuple[Any, int]:
            try:
                tensor = torch.empty(shape, dtype=dtype, device=device)
            except torch.OutOfMemoryError:
                raise out_of_memory(result.nbytes, result.device) from None
            return tensor, tensor.data_ptr()

        return make

    def stream_finder(self, ordinal: int) -> Callable[[], int]:
        current_stream = sys.modules["torch"].cuda.current_stream
        return lambda: current_stream(ordinal).cuda_stream


TORCH = TorchAdapter()
