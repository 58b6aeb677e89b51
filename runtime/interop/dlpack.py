"""Sharing memory with other libraries through DLPack.

NumPy makes and consumes the capsules, so that their deleters are native code, which is safe to run from
any thread and during shutdown. It knows neither bfloat16 nor device memory, so it is shown unsigned
integers on the CPU, and the true dtype and device are swapped in and out of the capsule.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from devir.runtime.device import CPU, Device, DeviceType
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.memory import layout
from devir.runtime.memory.allocator import allocator_for
from devir.runtime.memory.storage import Storage

if TYPE_CHECKING:
    from devir.runtime.interop.devir_tensor import Tensor

_VERSION = (1, 0)
_INT, _UINT, _FLOAT, _BFLOAT, _BOOL = 0, 1, 2, 4, 6
_DEVICE_CODES = {DeviceType.CPU: 1, DeviceType.CUDA: 2}
# Pinned host memory and managed memory are read like any other on their side.
_DEVICE_TYPES = {1: DeviceType.CPU, 2: DeviceType.CUDA, 3: DeviceType.CPU, 13: DeviceType.CUDA}
_LEGACY_DEFAULT_STREAM = 1
_READ_ONLY, _IS_COPIED = 1, 2
# DLManagedTensorVersioned has a version, a context, a deleter and flags before its DLTensor.
_VERSIONED, _FLAGS_OFFSET = b"dltensor_versioned", 24
_HEADER_OFFSETS = {b"dltensor": 0, _VERSIONED: 32}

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
    if code not in _DEVICE_TYPES:
        raise ArgumentError(
            f"DLPack device type {code} is not supported; move the tensor to the CPU or to CUDA"
        )
    return CPU if _DEVICE_TYPES[code] is DeviceType.CPU else Device(_DEVICE_TYPES[code], index)


def requested_device(code: int, index: int) -> Device:
    """The device that a consumer names as `dl_device`."""
    if code not in _DEVICE_CODES.values():
        raise ExportError(f"cannot export to DLPack device type {code}; ask for the CPU or for CUDA")
    return _device(code, index)


def _flags(capsule: object) -> ctypes.c_uint64:
    """The capsule's own flags. One from before version 1.0 has none set."""
    if _capsule_name(capsule) != _VERSIONED:
        return ctypes.c_uint64(0)
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, _VERSIONED) + _FLAGS_OFFSET)


def share(source: Tensor, max_version: tuple[int, int] | None, is_copy: bool) -> object:
    """A capsule of the tensor's memory."""
    device = source.device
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
    if is_copy:
        _flags(capsule).value |= _IS_COPIED
    return capsule


def capsule_of(source: Any) -> object:
    """On a GPU, the producer puts CUDA's default stream, where devir's tensors are used, after its own."""
    if not hasattr(source, "__dlpack__"):
        raise BufferError("it has no __dlpack__ method")
    code = source.__dlpack_device__()[0] if hasattr(source, "__dlpack_device__") else 0
    options = {"stream": _LEGACY_DEFAULT_STREAM} if _DEVICE_TYPES.get(code) is DeviceType.CUDA else {}
    try:
        return source.__dlpack__(**options, max_version=_VERSION)
    except TypeError:  # The protocol's way of saying that the producer predates versions.
        return source.__dlpack__(**options)


def as_bfloat16(capsule: object) -> object:
    """Relabel a capsule of 16-bit integers."""
    _Header.of(capsule).code = _BFLOAT
    return capsule


def consume(capsule: object) -> tuple[Storage, DType, layout.Sizes, layout.Sizes, int]:
    """The fields of a tensor that takes over the capsule's memory."""
    header = _Header.of(capsule)
    code, place = header.code, (header.device_type, header.device_id)
    device, dtype = _device(*place), _DTYPES.get((code, header.bits))
    if dtype is None or header.lanes != 1:
        raise ArgumentError(
            f"the dtype with DLPack code {code} and {header.bits} bits is not supported; "
            f"use one of {', '.join(DType.__members__)}"
        )
    readonly = bool(_flags(capsule).value & _READ_ONLY)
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
        readonly=readonly,
    )
    return storage, dtype, words.shape, strides, -first
