"""Writes one function of a kernel module: its control flow, local memory and calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import func, ir, llvm, scf
from devir.lowering.codegen.pointers import POINTER, Pointer, Variable
from devir.lowering.codegen.value import Value, emit, register_type, vector_type
from devir.runtime.dtypes import DType


@dataclass(frozen=True)
class Buffer:
    """A pointer parameter. With `exclusive`, what is written through it is reached through no other."""

    dtype: DType
    exclusive: bool = True


Parameter = DType | Buffer


class FunctionBuilder:
    """A back end subclasses this to say how real functions are computed."""

    # The instruction sets that the code may use, by LLVM's names.
    features: tuple[str, ...] = ()

    def __init__(self, block: ir.Block, parameters: Sequence[Parameter], module: ir.Operation) -> None:
        self.block = block
        self.module = module
        self.arguments: list[Any] = [
            Pointer(self, value, kind.dtype) if isinstance(kind, Buffer) else Value(self, value, kind)
            for value, kind in zip(block.arguments, parameters, strict=True)
        ]
        # Reports lanes that met bad data. Whoever emits an op points it at that op.
        self.fault: Callable[[Value, str], None]

    def widened(self, value: Value) -> Value:
        """A 16-bit float as a float32."""
        if value.dtype is DType.bfloat16:
            return (value.converted("arith.extui", DType.int32) << 16).bitcast(DType.float32)
        half = emit("arith.bitcast", vector_type("f16", value.width), value.value)
        return Value(self, half, value.dtype, value.width).converted("arith.extf", DType.float32)

    def narrowed(self, value: Value, dtype: DType) -> Value:
        """A float32 rounded to a 16-bit float."""
        if dtype is DType.float16:
            # Without the fence LLVM may narrow a float64 directly, for which it calls a library.
            fenced = llvm.call_intrinsic(value.value.type, "llvm.arithmetic.fence", [value.value], [], [])
            half = emit("arith.truncf", vector_type("f16", value.width), fenced)
            return Value(self, half, dtype, value.width).bitcast(dtype)
        # Rounds to nearest, ties to even. LLVM would call a library for this, or flush subnormals.
        bits = value.bitcast(DType.int32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.ne(value).where(0x7FC0, rounded).converted("arith.trunci", dtype)

    def function(self, name: str, *operands: Value) -> Value:
        return operands[0].apply("arith.remf" if name == "fmod" else f"math.{name}", *operands[1:])

    def constant(self, number: Any, dtype: DType) -> Value:
        return Value.literal(self, number, dtype)

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, DType.int64)

    def lane_numbers(self, width: int, dtype: DType = DType.int64) -> Value:
        if width == 1:
            return self.constant(0, dtype)
        numbers = ir.DenseElementsAttr.get(
            np.arange(width, dtype=dtype.numpy), type=register_type(dtype, width)
        )
        return Value(self, emit("arith.constant", numbers.type, value=numbers), dtype, width)

    def first_lanes(self, count: Value, width: int) -> Value:
        """A mask of the first `count` lanes, for a count from 0 up."""
        return self.lane_numbers(width, DType.int32) < count.least(width).cast(DType.int32)

    def stack(self, dtype: DType, count: int, width: int = 1) -> Pointer:
        """Room for `count` vectors of `width`, for as long as the function runs."""
        element = register_type(DType.uint8 if dtype is DType.bool else dtype, width)
        with ir.InsertionPoint.at_block_begin(self.block):
            alignment = integer_attribute(64 if count > 1 else min(64, dtype.itemsize * width))
            size, element = self.integer(count).value, ir.TypeAttr.get(element)
            return Pointer(
                self,
                emit("llvm.alloca", vector_type(POINTER), size, elem_type=element, alignment=alignment),
                dtype,
            )

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.integer(initial))

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        loop = scf.ForOp(*(self.integer(bound).value for bound in (start, stop, step)))
        with ir.InsertionPoint(loop.body):
            yield Value(self, loop.induction_variable, DType.int64)
            scf.YieldOp([])

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with ir.InsertionPoint(scf.IfOp(condition.value).then_block):
            yield
            scf.YieldOp([])

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        loop = scf.WhileOp([], [])
        with ir.InsertionPoint(loop.before.blocks.append()):
            scf.ConditionOp(condition().value, [])
        with ir.InsertionPoint(loop.after.blocks.append()):
            yield
            scf.YieldOp([])

    def call(
        self, name: str, *arguments: Value | Pointer | int, result: DType | None = None, width: int = 1
    ) -> Any:
        """Calls a function of the module or, if it has none of that name, of the C library."""
        values = [(each if isinstance(each, Pointer) else self.integer(each)).value for each in arguments]
        results = [] if result is None else [register_type(result, width)]
        if name not in ir.SymbolTable(self.module):
            with ir.InsertionPoint.at_block_begin(self.module.regions[0].blocks[0]):
                func.FuncOp(name, ([value.type for value in values], results), visibility="private")
        call = func.CallOp(results, name, values)
        return None if result is None else Value(self, call.result, result, width)


def parameter_types(parameters: Sequence[Parameter]) -> list[ir.Type]:
    return [vector_type(POINTER) if isinstance(kind, Buffer) else register_type(kind) for kind in parameters]


def parameter_attributes(parameters: Sequence[Parameter]) -> ir.Attribute:
    exclusive = [isinstance(kind, Buffer) and kind.exclusive for kind in parameters]
    return ir.ArrayAttr.get(
        [ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()} if on else {}) for on in exclusive]
    )
