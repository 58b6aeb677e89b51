"""Sharing memory with other libraries through DLPack.

NumPy makes and consumes the capsules, so that their deleters are native code, which is safe to run from
any thread and during shutdown. It knows neither bfloat16 nor device memory, so it is shown unsigned
integers on the CPU, and the true dtype and device are swapped in and out of the capsule.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from devir.runtime.device import CPU, Device, DeviceType
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.interop.foreign import is_cupy_type, is_torch_type, plain_array
from devir.runtime.memory import layout
from devir.runtime.memory.allocator import allocator_for
from devir.runtime.memory.storage import Storage
from devir.runtime.tensor import Tensor, tensor

_VERSION = (1, 0)
_INT, _UINT, _FLOAT, _BFLOAT, _BOOL = 0, 1, 2, 4, 6
_DEVICE_CODES = {DeviceType.CPU: 1, DeviceType.CUDA: 2}
_PINNED_HOST = 3
# DLManagedTensorVersioned has a version, a context, a deleter and flags before its DLTensor.
_HEADER_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExportError(Error, BufferError):
    """DLPack's consumers expect a BufferError from a tensor that cannot be exported."""


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )

    @staticmethod
    def of(capsule: object) -> _Header:
        name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
        if name not in _HEADER_OFFSETS:
            raise BufferError("its __dlpack__ did not return an unused DLPack capsule")
        return _Header.from_address(_capsule_pointer(capsule, name) + _HEADER_OFFSETS[name])

    def relabel(self, code: int, device: tuple[int, int]) -> None:
        self.code = code
        self.device_type, self.device_id = device


class _Producer:
    """Hands NumPy a capsule that exists already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def _type_code(dtype: DType) -> int:
    if dtype.is_float:
        return _BFLOAT if dtype is DType.bfloat16 else _FLOAT
    return _BOOL if dtype is DType.bool else _INT if dtype.is_signed else _UINT


_DTYPES = {(_type_code(dtype), 8 * dtype.itemsize): dtype for dtype in DType}


def device_code(device: Device) -> tuple[int, int]:
    return _DEVICE_CODES[device.type], device.index or 0


def _device(code: int, index: int) -> Device:
    if code in (_DEVICE_CODES[DeviceType.CPU], _PINNED_HOST):
        return CPU
    for device_type, known in _DEVICE_CODES.items():
        if code == known:
            return Device(device_type, index)
    raise ArgumentError(f"DLPack device type {code} is not supported; move the tensor to the CPU or to CUDA")


def export(
    source: Tensor,
    *,
    stream: Any = None,  # Operations on tensors are synchronous, so there is no work to wait for.
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """`source.__dlpack__`."""
    device = source.device if dl_device is None else _device(*dl_device)
    if copy is False and device != source.device:
        raise ExportError(f"cannot share a tensor on {source.device} with {device}; allow a copy")
    source = tensor(source, device) if copy else source.to(device)
    if source.storage.allocator is None:
        allocator_for(device).finish()
    elif not source.storage.allocator.is_real:
        raise ExportError(f"other libraries cannot use the emulated {device}; export its .to('cpu')")
    source.storage.share()
    if any(stride < 0 for stride in source.strides):
        # PyTorch aborts the process when it is given one.
        raise ExportError("cannot export a tensor with a negative stride; export its .contiguous()")
    if source.storage.readonly and (max_version is None or max_version < _VERSION):
        raise ExportError("DLPack before 1.0 cannot share read-only memory; export a devir.tensor() of it")
    itemsize = source.dtype.itemsize
    nbytes = (layout.extent(source.shape, source.strides)[1] + 1) * itemsize if source.numel else 0
    span = Storage(source.address, nbytes, CPU, owner=source.storage, readonly=source.storage.readonly)
    strides = [stride * itemsize for stride in source.strides] if source.numel else None
    words: Any = np.ndarray(source.shape, f"u{itemsize}", span.bytes(), 0, strides)
    capsule = words.__dlpack__(max_version=max_version)
    _Header.of(capsule).relabel(_type_code(source.dtype), device_code(device))
    return capsule


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of `source`, which has a `__dlpack__` method."""
    if isinstance(source, Tensor):
        return source[...]
    try:
        return _consume(_capsule(source))
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"cannot share the memory of this {type(source).__name__}: {error}; copy it with devir.tensor"
        ) from None


def _capsule(source: Any) -> object:
    if not hasattr(source, "__dlpack__"):
        raise BufferError("it has no __dlpack__ method")
    if is_torch_type(type(source)):
        if source.is_neg():  # PyTorch would export the memory, without the sign.
            raise BufferError("its negation is still pending")
        source = source.detach()
        if source.is_cuda:  # PyTorch exports only from its current device.
            with sys.modules["torch"].cuda.device(source.device):
                return _capsule_of(source)
    if is_cupy_type(type(source)):  # CuPy orders us after the stream of its current device.
        with source.device:
            return _capsule_of(source)
    if isinstance(source, np.ndarray):
        array = plain_array(source)
        if array.dtype == DType.bfloat16.numpy:
            capsule = _capsule_of(array.view(np.uint16))
            _Header.of(capsule).code = _BFLOAT
            return capsule
    return _capsule_of(source)


def _capsule_of(source: Any) -> object:
    """Naming no stream puts CUDA's default one, where devir's tensors are used, after the producer's."""
    try:
        return source.__dlpack__(max_version=_VERSION)
    except TypeError:  # The protocol's way of saying that the producer predates versions.
        return source.__dlpack__()


def _consume(capsule: object) -> Tensor:
    header = _Header.of(capsule)
    code, place = header.code, (header.device_type, header.device_id)
    device, dtype = _device(*place), _DTYPES.get((code, header.bits))
    if dtype is None or header.lanes != 1:
        raise ArgumentError(
            f"the dtype with DLPack code {code} and {header.bits} bits is not supported; "
            f"use one of {', '.join(DType.__members__)}"
        )
    header.relabel(_UINT, device_code(CPU))
    try:
        words = np.from_dlpack(_Producer(capsule))
    finally:
        header.relabel(code, place)  # The producer's deleter may read it.
    strides = tuple(stride // dtype.itemsize for stride in words.strides)
    first, last = layout.extent(words.shape, strides) if words.size else (0, -1)
    storage = Storage(
        words.ctypes.data + first * dtype.itemsize,
        (last - first + 1) * dtype.itemsize,
        device,
        owner=words,
        readonly=not words.flags.writeable,
    )
    return Tensor(storage, dtype, words.shape, strides, -first)
