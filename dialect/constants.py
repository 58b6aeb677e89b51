"""Constant data: conversion between dtypes, dense attributes, and the weights that live outside the IR."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import PassManager, arith, ir
from devir.dialect.types import TensorType, element_type, from_mlir, to_mlir
from devir.runtime.dtypes import DType

Data = NDArray[Any]

# Constants with more elements than this are kept outside the IR.
INLINE_LIMIT = 64


def convert(data: Any, dtype: DType) -> Data:
    """PyTorch's conversion. Where C leaves float to integer undefined, this is what x86 gives."""
    data = np.asarray(data)
    source = DType.of(data.dtype)
    if source is dtype:
        return data
    with np.errstate(all="ignore"):
        data = data.astype(source.compute.numpy, copy=False)
        if source.is_float and dtype.is_integer:
            wide = conversion_width(dtype).numpy
            least = np.iinfo(wide).min
            data = np.where(np.abs(data) < -float(least), data.astype(wide), least)
        return data.astype(dtype.compute.numpy, copy=False).astype(dtype.numpy, copy=False)


def conversion_width(dtype: DType) -> DType:
    """The integer type through which a float passes on its way to the integer type `dtype`."""
    return DType.int64 if dtype in (DType.int64, DType.uint8) else DType.int32


def raw_bytes(data: Data) -> Data:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def digest(data: Data) -> bytes:
    return hashlib.sha256(raw_bytes(data).data).digest()


def memory_of(data: Data) -> Hashable:
    """Equal for arrays that are the same view of the same memory, for as long as that lives."""
    return data.ctypes.data, data.dtype, data.shape, data.strides


def same_data(a: Data, b: Data) -> bool:
    """Whether dtype, shape and bytes agree. So 0.0 differs from -0.0, and equal NaNs are the same."""
    return memory_of(a) == memory_of(b) or (
        a.dtype == b.dtype and a.shape == b.shape and np.array_equal(raw_bytes(a), raw_bytes(b))
    )


def to_attribute(data: Data) -> ir.Attribute:
    dtype = DType.of(data.dtype)
    mlir_type = to_mlir(TensorType(data.shape, dtype))
    if data.size == 0:
        return ir.Attribute.parse(f"dense<> : {mlir_type}")
    if dtype is DType.bool:
        return ir.DenseElementsAttr.get(np.ascontiguousarray(data), shape=data.shape)
    bits = raw_bytes(data).view(f"u{dtype.itemsize}")
    return ir.DenseElementsAttr.get(bits, type=element_type(dtype), shape=data.shape)


def from_attribute(attribute: ir.Attribute) -> Data:
    if not (isinstance(attribute, ir.DenseElementsAttr) and isinstance(attribute.type, ir.RankedTensorType)):
        raise Invalid("needs its value as dense<...> : tensor<...>; for data outside the IR use devir.weight")
    stated = from_mlir(attribute.type)
    if stated.numel == 0:
        return np.empty(attribute.type.shape, stated.dtype.numpy)
    if stated.dtype is DType.bfloat16:
        attribute = _as_int16(attribute)
    data = np.asarray(memoryview(attribute))
    data = np.array(data.flat[0] if attribute.is_splat else data).view(stated.dtype.numpy)
    return np.broadcast_to(data, attribute.type.shape)


def _as_int16(attribute: ir.Attribute) -> ir.Attribute:
    """The bindings cannot read bf16 data, so MLIR folds a bitcast of it."""
    with attribute.context, ir.Location.unknown():
        scratch = ir.Module.create()
        with ir.InsertionPoint(scratch.body):
            stated = attribute.type
            bits_type = ir.RankedTensorType.get(stated.shape, element_type(DType.int16), stated.encoding)
            bits = arith.bitcast(bits_type, arith.ConstantOp(stated, attribute).result)
            keep = ir.Operation.create("func.return", operands=[bits])
        passes = PassManager.parse("builtin.module(sccp)")
        passes.enable_verifier(False)
        passes.run(scratch.operation)
        return keep.operands[0].owner.attributes["value"]


def weight_origin(key: str) -> str:
    """The model's name for a weight. The key of what is made from it has that name before a #."""
    return key.partition("#")[0]


def fits(key: str, data: Data, tensor: TensorType) -> bool:
    """Whether it can be the weight `key`. One that folding has reshaped still has its old shape."""
    is_shaped = data.shape == tensor.shape or (key != weight_origin(key) and data.size == tensor.numel)
    return is_shaped and DType.of(data.dtype) is tensor.dtype


class Weights(Mapping[str, Data]):
    """The constants that `devir.weight` refers to by name."""

    def __init__(self, named: Mapping[str, Data] | None = None) -> None:
        self._named = dict(named or {})
        self._clashes: dict[tuple[Any, ...], str] = {}
        self._suffixes: dict[str, int] = {}

    def add(self, name: str, data: Data) -> str:
        """Keep `data` and return its name, which is a new one if `name` is taken by other data."""
        if same_data(self._named.setdefault(name, data), data):
            return name
        key = (name, data.dtype, data.shape, digest(data))
        if self._clashes.get(key) not in self._named:
            self._clashes[key] = self.unused_name(name)
            self._named[self._clashes[key]] = data
        return self._clashes[key]

    def unused_name(self, name: str) -> str:
        fresh = name
        while fresh in self._named:
            self._suffixes[name] = self._suffixes.get(name, 0) + 1
            fresh = f"{name}_{self._suffixes[name]}"
        return fresh

    def move(self, equal: Mapping[str, Data]) -> None:
        """Keep these arrays in place of those that they equal, which can then be freed."""
        self._named |= equal

    def discard(self, name: str) -> None:
        self._named.pop(name, None)

    def keep_only(self, names: set[str]) -> None:
        self._named = {name: data for name, data in self._named.items() if name in names}
        self._clashes = {key: name for key, name in self._clashes.items() if name in names}

    def __getitem__(self, name: str) -> Data:
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)
