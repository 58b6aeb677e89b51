"""The runtime tensor: a strided view of storage that knows its device."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.interop import dlpack
from devir.runtime.interop.shim import TensorStruct
from devir.runtime.memory import layout
from devir.runtime.memory.allocator import allocator_for
from devir.runtime.memory.storage import Storage, copy_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Made by `devir.tensor` and `devir.from_dlpack`. Strides and the offset count elements."""

    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int = 0

    @staticmethod
    def dense(storage: Storage, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return Tensor(storage, dtype, shape, layout.dense_strides(shape))

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DType, device: Device = CPU) -> Tensor:
        layout.check_shape(shape, dtype.itemsize)
        return Tensor.dense(Storage.allocate(math.prod(shape) * dtype.itemsize, device), dtype, shape)

    @property
    def device(self) -> Device:
        return self.storage.device

    @property
    def storage_size(self) -> int:
        """Bytes of the whole storage, not of this view."""
        return self.storage.nbytes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        """Of the first element."""
        return self.storage.address + self.storage_offset * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return layout.is_dense(self.shape, self.strides)

    @property
    def handle(self) -> int:
        """The address of the C struct that `devir/shim.h` reads. It is valid while this tensor lives."""
        self.storage.share()  # C code uses the memory in streams that devir does not know.
        # setdefault is atomic, so threads that race here agree on one struct.
        struct = vars(self).get("_struct") or vars(self).setdefault("_struct", TensorStruct.of(self))
        return struct.address

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device='{self.device}')"

    def __getitem__(self, index: Any) -> Tensor:
        """A view, for integers, slices, None and `...`."""
        shape, strides, offset = layout.sliced(self.shape, self.strides, index)
        return Tensor(self.storage, self.dtype, shape, strides, self.storage_offset + offset)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape, in which one size may be -1. A view if this tensor is dense."""
        sizes = layout.reshaped(self.shape, _sizes(shape))
        layout.check_shape(sizes, self.dtype.itemsize)
        return replace(self.contiguous(), shape=sizes, strides=layout.dense_strides(sizes))

    def resize(self, *shape: Any) -> Tensor:
        """A copy in any shape on the same device: the elements in row-major order, cut or padded with 0."""
        resized = Tensor.empty(_sizes(shape), self.dtype)
        elements = resized.numpy().reshape(-1)
        kept = min(self.numel, resized.numel)
        elements[:kept] = self.numpy().flat[:kept]
        elements[kept:] = 0
        return resized.to(self.device)

    def contiguous(self) -> Tensor:
        """This tensor if it is dense and row-major, else such a copy on the same device."""
        return self if self.is_dense else self.dense_copy()

    def dense_copy(self) -> Tensor:
        """A dense copy, made on this tensor's device."""
        self.storage.check_current()
        copy = Tensor.empty(self.shape, self.dtype, self.device)
        if self.numel:
            view = layout.StridedView(self.shape, self.strides, self.dtype.itemsize)
            allocator_for(self.device).gather(copy.address, self.address, view)
        return copy

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on `device`, else a dense copy there."""
        device = Device.of(device).resolved()
        if device == self.device:
            return self
        self.storage.check_current()
        source, moved = self.contiguous(), Tensor.empty(self.shape, self.dtype, device)
        copy_bytes(moved.address, device, source.address, self.device, moved.storage_size)
        return moved

    def numpy(self) -> NDArray[Any]:
        """An array that shares this tensor's memory on the CPU, and a copy from any other device."""
        if self.numel == 0:
            return np.empty(self.shape, self.dtype.numpy)
        itemsize = self.dtype.itemsize
        start, nbytes = layout.StridedView(self.shape, self.strides, itemsize).span()
        if self.device.is_cpu:
            span = Storage(
                self.address + start, nbytes, CPU, owner=self.storage, readonly=self.storage.readonly
            )
        else:
            self.storage.check_current()
            span = Storage.allocate(nbytes, CPU)
            copy_bytes(span.address, CPU, self.address + start, self.device, nbytes)
        strides = [stride * itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, span.bytes(), -start, strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and not self.device.is_cpu:
            raise ArgumentError(f"NumPy cannot share memory on {self.device}; allow a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,  # Operations on tensors are synchronous, so there is no work to wait for.
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.device if dl_device is None else dlpack.requested_device(*dl_device)
        if device == self.device:
            source = self.dense_copy() if copy else self
        elif copy is False:
            raise dlpack.ExportError(f"cannot share a tensor on {self.device} with {device}; allow a copy")
        else:
            source = self.to(device)
        return dlpack.share(source, max_version, is_copy=source is not self)


def _sizes(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Sizes that came one by one, or as one sequence."""
    sizes = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise ArgumentError(f"the shape {sizes!r} is not valid; use integers") from None
