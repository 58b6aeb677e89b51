"""Tensor and scalar types as Python values, PyTorch's promotion rules, and the mapping to MLIR's types."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ir
from devir.dialect.symbolic.sizes import Size, Symbol, product
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.memory.layout import MAX_RANK

Shape = tuple[Size, ...]

DYNAMIC = ir.ShapedType.get_dynamic_size()
MAX_BYTES = 2**48
ELEMENT_NAMES = {
    DType.bool: "i1",
    DType.uint8: "ui8",
    DType.int8: "i8",
    DType.int16: "i16",
    DType.int32: "i32",
    DType.int64: "i64",
    DType.float16: "f16",
    DType.bfloat16: "bf16",
    DType.float32: "f32",
    DType.float64: "f64",
}
_ELEMENTS = {name: dtype for dtype, name in ELEMENT_NAMES.items()}
SCALAR_TYPES = {"i1": DType.bool, "i64": DType.int64, "index": DType.int64, "f64": DType.float64}


@dataclass(frozen=True)
class TensorType:
    """A tensor's type. With no device it is open: the compiler chooses."""

    shape: Shape
    dtype: DType
    device: Device | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, where it is known to be static."""
        return tuple(map(operator.index, self.shape))  # type: ignore[arg-type]

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.device)

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"


@dataclass(frozen=True)
class ScalarType(TensorType):
    """A builtin `i1`, `i64`, `index` or `f64`: a host value that promotes like a Python number."""

    def __str__(self) -> str:
        return f"a {self.dtype} scalar"


def show_shape(shape: Iterable[Size | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_limits(shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_RANK:
        raise Invalid(f"a tensor cannot have {len(shape)} dimensions; use at most {MAX_RANK}")
    # Sizes of 0 are left out, since the strides of an empty tensor must fit as well.
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) * dtype.itemsize > MAX_BYTES:
        shown = show_shape("?" if size == DYNAMIC else size for size in shape)
        raise Invalid(f"the type {dtype}{shown} is too large; a tensor holds at most 2**48 bytes")


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else 1 if dtype.is_integer else 0


def promote_dtypes(a: DType, b: DType) -> DType:
    if a is b or _category(a) != _category(b):
        return max(a, b, key=_category)
    if {a, b} == {DType.uint8, DType.int8}:
        return DType.int16
    return DType.float32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)


def promote(operands: Iterable[TensorType]) -> DType:
    """`torch.result_type`: rank-0 tensors, and then scalars, count only if they are of a higher category."""
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, ScalarType):
            tiers[2].append(DType.float32 if operand.dtype.is_float else operand.dtype)
        else:
            tiers[0 if operand.rank else 1].append(operand.dtype)
    return max((functools.reduce(promote_dtypes, tier) for tier in tiers if tier), key=_category)


def element_type(dtype: DType) -> ir.Type:
    return ir.Type.parse(ELEMENT_NAMES[dtype])


def device_attribute(device: Device) -> ir.Attribute:
    return ir.DynamicAttr.get("devir.device", [ir.StringAttr.get(str(device))])


def to_mlir(tensor: TensorType) -> ir.Type:
    if isinstance(tensor, ScalarType):
        return element_type(tensor.dtype)
    shape = tuple(size if isinstance(size, int) else DYNAMIC for size in tensor.shape)
    return _tensor_type(ir.Context.current, shape, tensor.dtype, tensor.device)


def from_mlir(mlir_type: ir.Type) -> TensorType:
    """The type as stated. Each `?` becomes a size that equals no other."""
    stated = _read(mlir_type)
    if DYNAMIC not in stated.shape:
        return stated
    dynamic = unknown_sizes()
    return stated.with_shape([next(dynamic) if size == DYNAMIC else size for size in stated.shape])


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def device_of(mlir_type: ir.Type) -> Device | None:
    """The device that a tensor type states, or None if it is open."""
    return _read(mlir_type).device


def with_device(mlir_type: ir.Type, device: Device | None) -> ir.Type:
    return to_mlir(replace(_read(mlir_type), device=device))


class _Unknown(Symbol):
    def __str__(self) -> str:
        return "?"


_unknown_ids = itertools.count()


def unknown_sizes() -> Iterator[Size]:
    return (_Unknown(str(number)).expr for number in _unknown_ids)


# These hold MLIR objects and so keep their context alive; `new_context` empties them.
CONTEXT_CACHES: list[Any] = []


def context_cache(function: Any) -> Any:
    CONTEXT_CACHES.append(functools.lru_cache(maxsize=4096)(function))
    return CONTEXT_CACHES[-1]


@context_cache
def _tensor_type(context: ir.Context, shape: tuple[int, ...], dtype: DType, device: Device | None) -> ir.Type:
    encoding = device_attribute(device) if device else None
    return ir.RankedTensorType.get(shape, element_type(dtype), encoding, loc=ir.Location.unknown())


@context_cache
def _read(mlir_type: ir.Type) -> TensorType:
    if isinstance(mlir_type, ir.RankedTensorType):
        encoding = mlir_type.encoding
    elif isinstance(mlir_type, ir.MemRefType) and mlir_type.memory_space is not None:
        encoding = mlir_type.memory_space  # a buffer of the lowered IR
    elif str(mlir_type) in SCALAR_TYPES:
        return ScalarType((), SCALAR_TYPES[str(mlir_type)])
    else:
        raise Invalid(
            f"type {mlir_type} is not supported; use a ranked tensor, or one of {', '.join(SCALAR_TYPES)}"
        )
    element = str(mlir_type.element_type)
    if element not in _ELEMENTS:
        raise Invalid(f"element type {element} is not supported; use one of {', '.join(_ELEMENTS)}")
    check_limits(tuple(mlir_type.shape), _ELEMENTS[element])
    device = None if encoding is None else read_device(encoding)
    return TensorType(tuple(mlir_type.shape), _ELEMENTS[element], device)


def read_device(attribute: ir.Attribute) -> Device:
    # MLIR does not check the parameters of an attribute that is defined in Python.
    if isinstance(attribute, ir.DynamicAttr) and attribute.attr_name == "devir.device":
        match [parameter.maybe_downcast() for parameter in attribute.params]:
            case [ir.StringAttr() as name]:
                try:
                    return Device.of(name.value_bytes.decode(errors="replace"))
                except ArgumentError as error:
                    raise Invalid(str(error)) from None
    raise Invalid(f'{attribute} is not a device; write it as #devir.device<"cuda:0">')
