"""Memory inside a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import ir
from devir.lowering.codegen.value import Number, Value, emit, register_type, vector_type
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.lowering.codegen.function import FunctionBuilder

POINTER = "!llvm.ptr"
_DYNAMIC_INDEX = -(2**31)


def _int32(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(register_type(DType.int32), value)


class Pointer:
    """The address of an element or, after adding a vector of offsets, of `width` scattered elements."""

    def __init__(self, code: FunctionBuilder, value: ir.Value, dtype: DType, width: int = 1) -> None:
        self.code = code
        self.value = value
        self.dtype = dtype
        self.width = width
        self.stored = DType.uint8 if dtype is DType.bool else dtype

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(address.code, emit("llvm.inttoptr", vector_type(POINTER), address.value), dtype)

    def address(self) -> Value:
        return Value(self.code, emit("llvm.ptrtoint", register_type(DType.int64), self.value), DType.int64)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.value, dtype)

    def __add__(self, offset: Value | int) -> Pointer:
        offset = self.code.integer(offset)
        value = emit(
            "llvm.getelementptr",
            self.value.type if offset.width == 1 else vector_type(str(self.value.type), offset.width),
            self.value,
            offset.value,
            rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
            elem_type=ir.TypeAttr.get(register_type(self.stored)),
        )
        return Pointer(self.code, value, self.dtype, offset.width)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Number) -> None:
        (self + offset).store(value)

    def load(
        self,
        width: int = 1,
        mask: Value | None = None,
        alignment: int | None = None,
        is_volatile: bool = False,
    ) -> Value:
        """`width` elements from here on. A lane that `mask` hides reads no memory, and is 0."""
        width, alignment = max(width, self.width), alignment or self.dtype.itemsize
        result = register_type(self.stored, width)
        if mask is None and self.width == 1:
            flags = {"volatile_": ir.UnitAttr.get()} if is_volatile else {}
            value = emit("llvm.load", result, self.value, alignment=integer_attribute(alignment), **flags)
        elif mask is not None and mask.width == self.width == 1:
            loaded = self.code.variable(self.code.constant(0, self.dtype).spread(width))
            with self.code.when(mask):
                loaded.set(self.load(width, alignment=alignment))
            return loaded.get()
        else:
            zeros = self.code.constant(0, self.stored).spread(width).value
            name = "llvm.intr.masked.gather" if self.width > 1 else "llvm.intr.masked.load"
            value = emit(
                name, result, self.value, self._mask(mask, width), zeros, alignment=_int32(alignment)
            )
            # LLVM would make poison of the zeros in unused lanes, and then abort on the load for AVX2.
            value = emit("llvm.freeze", result, value)
        return Value(self.code, value, self.stored, width).cast(self.dtype)

    def store(
        self, value: Number, mask: Value | None = None, alignment: int | None = None, is_cached: bool = True
    ) -> None:
        lanes = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        lanes, alignment = lanes.cast(self.stored).spread(self.width), alignment or self.dtype.itemsize
        if mask is None and self.width == 1:
            attributes = {"alignment": integer_attribute(alignment)}
            attributes |= {} if is_cached else {"nontemporal": ir.UnitAttr.get()}
            ir.Operation.create("llvm.store", [], [lanes.value, self.value], attributes)
        elif mask is not None and mask.width == self.width == 1:
            with self.code.when(mask):
                self.store(lanes, alignment=alignment)
        else:
            name = "llvm.intr.masked.scatter" if self.width > 1 else "llvm.intr.masked.store"
            operands = [lanes.value, self.value, self._mask(mask, lanes.width)]
            ir.Operation.create(name, [], operands, {"alignment": _int32(alignment)})

    def prefetch(self, locality: int = 2) -> None:
        attributes = {"rw": _int32(0), "hint": _int32(locality), "cache": _int32(1)}
        ir.Operation.create("llvm.intr.prefetch", [], [self.value], attributes)

    def _mask(self, mask: Value | None, width: int) -> ir.Value:
        return (mask or self.code.constant(True, DType.bool)).spread(width).value


class Variable:
    """A value that changes in a loop or branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._model = initial
        self._slot = initial.code.stack(initial.dtype, 1, initial.width)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._model.width)

    def set(self, value: Number) -> None:
        self._slot.store(self._model.like(value).spread(self._model.width))
