"""Values and pointers inside a kernel. Python's operators on them emit MLIR at the insertion point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from devir.dialect.constants import conversion_width, convert
from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import arith, ir
from devir.dialect.ops.pointwise.arithmetic import DIVISION_BY_ZERO
from devir.dialect.types import context_cache
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.lowering.codegen.function import FunctionBuilder

Number: TypeAlias = "Value | bool | int | float"


def emit(name: str, result: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [result], operands, attributes).result


def register_type(dtype: DType, width: int = 1) -> ir.Type:
    """16-bit floats are held as their bits, since all arithmetic on them is done in float32."""
    bits = 1 if dtype is DType.bool else dtype.itemsize * 8
    return vector_type(f"f{bits}" if dtype.is_float and bits > 16 else f"i{bits}", width)


def vector_type(element: str, width: int = 1) -> ir.Type:
    return _parsed(ir.Context.current, element if width == 1 else f"vector<{width}x{element}>")


@context_cache
def _parsed(context: ir.Context, text: str) -> ir.Type:
    return ir.Type.parse(text)


def _binary(floats: str | None, integers: str, bools: str | None = None, unsigned: str | None = None) -> Any:
    def method(self: Value, other: Number) -> Value:
        name = floats if self.dtype.is_float else bools if self.dtype is DType.bool else None
        name = name or (unsigned if unsigned and not self.dtype.is_signed else integers)
        return self.apply(f"arith.{name}", other)

    return method


def _reflected(method: Callable[[Value, Value], Value]) -> Callable[[Value, Number], Value]:
    return lambda self, other: method(self.like(other), self)


def _comparison(floats: str, integers: str) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        a, b = self.matched(other)
        if self.dtype.is_float:
            name, predicate = "arith.cmpf", getattr(arith.CmpFPredicate, floats)
        else:
            sign = "" if integers in ("eq", "ne") else "s" if self.dtype.is_signed else "u"
            name, predicate = "arith.cmpi", getattr(arith.CmpIPredicate, sign + integers)
        result = register_type(DType.bool, a.width)
        value = emit(name, result, a.value, b.value, predicate=integer_attribute(int(predicate)))
        return Value(self.code, value, DType.bool, a.width)

    return method


class Value:
    """A scalar, or a vector of `width` elements. A scalar is spread when it meets a vector."""

    def __init__(self, code: FunctionBuilder, value: ir.Value, dtype: DType, width: int = 1) -> None:
        self.code = code
        self.value = value
        self.dtype = dtype
        self.width = width

    @staticmethod
    def literal(code: FunctionBuilder, number: Any, dtype: DType) -> Value:
        data, mlir_type = convert(np.asarray(number), dtype), register_type(dtype)
        if isinstance(mlir_type, ir.FloatType):
            attribute = ir.FloatAttr.get(mlir_type, float(data))
        else:
            attribute = ir.IntegerAttr.get(mlir_type, int(data.view(f"i{dtype.itemsize}")))
        return Value(code, emit("arith.constant", mlir_type, value=attribute), dtype)

    def like(self, number: Number) -> Value:
        return number if isinstance(number, Value) else Value.literal(self.code, number, self.dtype)

    def spread(self, width: int) -> Value:
        if width in (1, self.width):
            return self
        return Value(
            self.code,
            emit("vector.broadcast", register_type(self.dtype, width), self.value),
            self.dtype,
            width,
        )

    def matched(self, *others: Number) -> list[Value]:
        operands = [self, *map(self.like, others)]
        return [operand.spread(max(each.width for each in operands)) for operand in operands]

    def apply(self, name: str, *others: Number) -> Value:
        """An op whose operands and result all have this dtype."""
        operands = self.matched(*others)
        value = emit(name, operands[0].value.type, *(operand.value for operand in operands))
        return Value(self.code, value, self.dtype, operands[0].width)

    __add__ = __radd__ = _binary("addf", "addi", "ori")
    __mul__ = __rmul__ = _binary("mulf", "muli", "andi")
    __sub__ = _binary("subf", "subi")
    __and__, __or__, __xor__ = _binary(None, "andi"), _binary(None, "ori"), _binary(None, "xori")
    __lshift__, __rshift__ = _binary(None, "shli"), _binary(None, "shrsi", unsigned="shrui")
    # These two are for counts and positions, which are never negative.
    __floordiv__, __mod__ = _binary(None, "divui"), _binary(None, "remui")
    least, greatest = _binary(None, "minsi", unsigned="minui"), _binary(None, "maxsi", unsigned="maxui")
    __lt__, __le__ = _comparison("OLT", "lt"), _comparison("OLE", "le")
    __gt__, __ge__ = _comparison("OGT", "gt"), _comparison("OGE", "ge")
    eq, ne = _comparison("OEQ", "eq"), _comparison("UNE", "ne")

    def __neg__(self) -> Value:
        return self.apply("arith.negf") if self.dtype.is_float else self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __truediv__(self, other: Number) -> Value:
        """Integers round towards zero, and a zero divisor is a fault."""
        if self.dtype.is_float:
            return self.apply("arith.divf", other)
        divisor, negating = self._safe_divisor(self.like(other))
        return negating.where(-self, _binary(None, "divsi", unsigned="divui")(self, divisor))

    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)

    def fmod(self, other: Value) -> Value:
        if self.dtype.is_float:
            return self.call("fmod", other)
        return _binary(None, "remsi", unsigned="remui")(self, self._safe_divisor(other)[0])

    def _safe_divisor(self, divisor: Value) -> tuple[Value, Value]:
        # Dividing by 0, or the least integer by -1, would trap.
        self.code.fault(divisor.eq(0), DIVISION_BY_ZERO)
        negating = divisor.eq(-1) if self.dtype.is_signed else self.code.constant(False, DType.bool)
        return (divisor.eq(0) | negating).where(divisor.like(1), divisor), negating

    def fma(self, factor: Number, addend: Number) -> Value:
        return (
            self.apply("llvm.intr.fmuladd", factor, addend) if self.dtype.is_float else self * factor + addend
        )

    def call(self, function: str, *others: Number) -> Value:
        """A function named as in MLIR's math dialect, or `fmod`."""
        return self.code.function(function, *self.matched(*others))

    def where(self, a: Number, b: Number) -> Value:
        model = a if isinstance(a, Value) else b
        assert isinstance(model, Value)
        a, b = model.like(a).spread(self.width).matched(b)
        return Value(
            self.code, emit("arith.select", a.value.type, self.value, a.value, b.value), a.dtype, a.width
        )

    def converted(self, name: str, dtype: DType) -> Value:
        return Value(self.code, emit(name, register_type(dtype, self.width), self.value), dtype, self.width)

    def bitcast(self, dtype: DType) -> Value:
        return self.converted("arith.bitcast", dtype)

    def cast(self, dtype: DType) -> Value:
        """The same conversion as `devir.dialect.constants.convert`."""
        source = self.dtype
        if source is dtype:
            return self
        if source is not source.compute:
            return self.code.widened(self).cast(dtype)
        if dtype is not dtype.compute:
            return self.code.narrowed(self.cast(DType.float32), dtype)
        if dtype is DType.bool:
            return self.ne(0)
        if source.is_float and dtype.is_float:
            return self.converted("arith.extf" if dtype is DType.float64 else "arith.truncf", dtype)
        if dtype.is_float:
            return self.converted("arith.sitofp" if source.is_signed else "arith.uitofp", dtype)
        if source.is_float:
            wide = conversion_width(dtype)
            least = int(np.iinfo(wide.numpy).min)
            return (
                (self.call("absf") < -float(least))
                .where(self.converted("arith.fptosi", wide), least)
                .cast(dtype)
            )
        if source is DType.bool or source.itemsize < dtype.itemsize:
            return self.converted("arith.extsi" if source.is_signed else "arith.extui", dtype)
        return (
            self.bitcast(dtype)
            if source.itemsize == dtype.itemsize
            else self.converted("arith.trunci", dtype)
        )

    def shuffle(self, other: Value, positions: Sequence[int]) -> Value:
        """Elements of `self` followed by `other`. A single position gives a scalar."""
        result = register_type(self.dtype, len(positions))
        if len(positions) == 1:
            value = emit("llvm.extractelement", result, self.value, self.code.integer(positions[0]).value)
        else:
            mask = ir.DenseI32ArrayAttr.get(list(positions))
            value = emit("llvm.shufflevector", result, self.value, other.value, mask=mask)
        return Value(self.code, value, self.dtype, len(positions))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined into a scalar."""
        result = self
        while result.width > 1:
            half = result.width // 2
            result = combine(
                result.shuffle(result, range(half)), result.shuffle(result, range(half, 2 * half))
            )
        return result

    def any(self) -> Value:
        if self.width == 1:
            return self
        return Value(
            self.code, emit("llvm.intr.vector.reduce.or", register_type(DType.bool), self.value), DType.bool
        )
