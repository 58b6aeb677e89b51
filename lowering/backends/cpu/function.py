"""Functions of the CPU's kernel module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from devir.dialect.mlir import func, ir
from devir.lowering.backends.cpu.math import approximations, half_precision, wide_functions
from devir.lowering.backends.cpu.target import Target
from devir.lowering.codegen.function import FunctionBuilder, Parameter, parameter_attributes, parameter_types
from devir.lowering.codegen.value import Value, register_type
from devir.runtime.dtypes import DType

_INSTRUCTIONS = {"absf", "ceil", "copysign", "floor", "roundeven", "sqrt", "trunc"}
_APPROXIMATIONS = {
    DType.float32: approximations.FLOAT32 | wide_functions.FLOAT32,
    DType.float64: wide_functions.FLOAT64,
}


class CpuFunctionBuilder(FunctionBuilder):
    target: Target
    returned: Value | None = None

    def _lacks_conversions(self, dtype: DType) -> bool:
        return dtype is DType.float16 and self.target.architecture == "x86_64" and "f16c" not in self.features

    def widened(self, value: Value) -> Value:
        if self._lacks_conversions(value.dtype):
            return half_precision.widened(value.converted("arith.extui", DType.int32))
        return super().widened(value)

    def narrowed(self, value: Value, dtype: DType) -> Value:
        if self._lacks_conversions(dtype):
            return half_precision.narrowed(value).converted("arith.trunci", dtype)
        return super().narrowed(value, dtype)

    def function(self, name: str, *operands: Value) -> Value:
        dtype = operands[0].dtype
        if name in _INSTRUCTIONS:
            return super().function(name, *operands)
        approximation = _APPROXIMATIONS[dtype].get(name)
        if approximation is None:
            return self._from_library(name, *operands)
        if name not in approximations.OUT_OF_REACH:
            return approximation(*operands)
        result, is_beyond = (
            self.variable(approximation(*operands)),
            approximations.OUT_OF_REACH[name](*operands),
        )
        with self.when(is_beyond.any()):
            result.set(is_beyond.where(self._from_library(name, *operands), result.get()))
        return result.get()

    def _from_library(self, name: str, *operands: Value) -> Value:
        dtype, width = operands[0].dtype, operands[0].width
        symbol = name.replace("powf", "pow") + ("f" if dtype is DType.float32 else "")
        if width == 1:
            return self.call(symbol, *operands, result=dtype)
        spilled = [self.stack(dtype, width) for _ in operands]
        for memory, operand in zip(spilled, operands, strict=True):
            memory.store(operand)
        with self.loop(0, width) as lane:
            spilled[0][lane] = self.call(symbol, *(memory[lane] for memory in spilled), result=dtype)
        return spilled[0].load(width)


class KernelModule:
    def __init__(self, operation: ir.Operation, target: Target) -> None:
        self.operation = operation
        self.target = target

    def __contains__(self, name: str) -> bool:
        return name in ir.SymbolTable(self.operation)

    @contextlib.contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[Parameter],
        result: DType | None = None,
        exported: bool = False,
        inline: bool = True,
    ) -> Iterator[CpuFunctionBuilder]:
        """A function with a `result` returns what is left in `returned`."""
        results = [] if result is None else [register_type(result)]
        with ir.InsertionPoint(self.operation.regions[0].blocks[0]):
            function = func.FuncOp(name, (parameter_types(parameters), results))
        function.attributes["arg_attrs"] = parameter_attributes(parameters)
        if not exported:
            function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        if not inline:
            function.attributes["llvm.passthrough"] = ir.ArrayAttr.get([ir.StringAttr.get("noinline")])
        with ir.InsertionPoint(function.add_entry_block()):
            code = CpuFunctionBuilder(function.entry_block, parameters, self.operation)
            code.target, code.features = self.target, self.target.features
            yield code
            func.ReturnOp([code.returned.value] if code.returned else [])
