"""Makes devir's tensors from those of any library."""

from __future__ import annotations

import copyreg
from typing import Any

import numpy as np

from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.interop.devir_adapter import DEVIR
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.interop.libraries import elements_of, find_adapter

__all__ = ["Tensor", "from_dlpack", "tensor"]


def tensor(array: Any, device: Any = "cpu") -> Tensor:
    """A dense copy on `device` of a NumPy, PyTorch, CuPy or devir tensor, or of nested lists of numbers."""
    device = Device.of(device).resolved()
    source = elements_of(array)
    if isinstance(source, Tensor):
        return source.dense_copy() if source.device == device else source.to(device)
    copy = Tensor.empty(source.shape, DType.of(source.dtype))
    np.copyto(copy.numpy(), source)
    return copy.to(device)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of `source`, which has a `__dlpack__` method."""
    return (find_adapter(type(source)) or DEVIR).shared(source)[...]


# Users' pickles name `tensor` by this module's path, so it must stay here.
copyreg.pickle(Tensor, lambda pickled: (tensor, (pickled.numpy(), str(pickled.device))))
