"""Chooses the adapter for a value, and for the results of a call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.errors import ArgumentError
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.cupy_adapter import CUPY
from devir.runtime.interop.devir_adapter import DEVIR
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.interop.numpy_adapter import NUMPY
from devir.runtime.interop.torch_adapter import TORCH
from devir.runtime.memory import layout
from devir.runtime.memory.storage import Recycler

# devir's comes last, since it takes anything that speaks DLPack.
ADAPTERS = (NUMPY, TORCH, CUPY, DEVIR)
# Those that a saved file may name for its results.
KINDS = {adapter.kind: adapter for adapter in (NUMPY, TORCH, DEVIR)}


def find_adapter(cls: type) -> Adapter | None:
    for adapter in ADAPTERS:
        if adapter.owns(cls):
            return adapter
    return None


def adapter_for(cls: type) -> Adapter:
    if (adapter := find_adapter(cls)) is None:
        raise ArgumentError(f"a value of type {cls.__name__}; pass a NumPy, PyTorch, CuPy or devir tensor")
    return adapter


def result_adapter(signatures: Iterable[Signature], default: Adapter) -> Adapter:
    """That of the first tensor argument that is not NumPy's, since NumPy values mix with any kind.

    `default` is the program's own. It serves when there is no tensor, and for all tensors of its kind.
    """
    adapters = [signature[0] for signature in signatures if isinstance(signature, tuple)] or [default]
    chosen = next((adapter for adapter in adapters if adapter is not NUMPY), NUMPY)
    return default if chosen.kind == default.kind else chosen


def result_maker(adapter: Adapter, result: Allocation, recycler: Recycler) -> Maker:
    """For memory that devir allocates. A result that is not on the CPU is then a devir tensor."""
    layout.check_shape(result.shape, result.dtype.itemsize)
    return (adapter if result.device.is_cpu else DEVIR).host_maker(result, recycler)


def elements_of(value: Any) -> Tensor | NDArray[Any]:
    """The elements of any tensor or nested list, which may or may not share its memory."""
    try:
        return (find_adapter(type(value)) or NUMPY).elements(value)
    except ArgumentError as error:
        raise ArgumentError(f"cannot make a tensor from {error}") from None


def host_array(value: Any) -> NDArray[Any]:
    return np.asarray(elements_of(value))
