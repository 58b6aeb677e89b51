"""Runs a module in NumPy, op by op. This is the meaning that passes and kernels are tested against."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition import codec
from devir.dialect.definition.op import OPS, Constraints, Op
from devir.dialect.diagnostics import CompileError, Invalid, describe
from devir.dialect.mlir import arith, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.structure import Check
from devir.dialect.types import SCALAR_TYPES, ScalarType, TensorType, from_mlir, is_tensor
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, ExecutionError
from devir.runtime.plan.scalars import OPERATIONS


def apply(op: Op, result: TensorType, inputs: Sequence[Any]) -> Data:
    with np.errstate(all="ignore"):
        return convert(op.reference(result, *map(np.asarray, inputs)), result.dtype)


def scalar_operation(operation: ir.Operation) -> str:
    """The key in `OPERATIONS` for an op of the host's scalar arithmetic."""
    key = operation.name.removeprefix("arith.")
    if key == "cmpi":
        key += " " + arith.CmpIPredicate(operation.attributes["predicate"].value).name
    supported = all(str(value.type) in SCALAR_TYPES for value in (*operation.operands, *operation.results))
    if not supported or (key not in OPERATIONS and key != "constant"):
        remedy = "use devir ops for tensors, and for scalars the arith ops " + ", ".join(OPERATIONS)
        raise CompileError.at(operation.location, f"'{operation.name}' op cannot be compiled; {remedy}")
    return key


def evaluate(module: Module, *arguments: Any) -> list[Any]:
    """The results of the module's entry function."""
    with module.editing():
        function = module.entry()
        return _run(function.entry_block, dict(zip(function.arguments, arguments, strict=True)), module)


def _run(block: ir.Block, values: dict[ir.Value, Any], module: Module) -> list[Any]:
    *body, terminator = (operation.operation for operation in block)
    for operation in body:
        name, operands = operation.name, [values[operand] for operand in operation.operands]
        if name in OPS:
            values[operation.result] = _run_op(operation, values, module)
        elif name == "devir.fused":
            values.update(
                zip(operation.results, _run(operation.regions[0].blocks[0], values, module), strict=True)
            )
        elif name == "devir.dim":
            values[operation.result] = operands[0].shape[operation.attributes["dim"].value]
        elif name == "devir.check":
            if not operands[0]:
                shown = zip(Check.of(operation).parts, [*operands[1:], ""], strict=True)
                raise ArgumentError("".join(f"{part}{value}" for part, value in shown))
        elif name == "arith.constant" and not is_tensor(operation.result):
            values[operation.result] = operation.attributes["value"].value
        else:
            values[operation.result] = OPERATIONS[scalar_operation(operation)](*operands)
    return [values[operand] for operand in terminator.operands]


def _run_op(operation: ir.Operation, values: dict[ir.Value, Any], module: Module) -> Data:
    op, inputs = codec.decode(operation, values.__getitem__)
    types = [
        TensorType(values[value].shape, DType.of(values[value].dtype))
        if is_tensor(value)
        else from_mlir(value.type)
        for value in inputs
    ]
    data = [
        np.asarray(values[value], tensor.dtype.numpy) if isinstance(tensor, ScalarType) else values[value]
        for value, tensor in zip(inputs, types, strict=True)
    ]
    try:
        result = codec.result_type(op, types, operation.result.type, Constraints())
        return op.reference(result, module.weights) if isinstance(op, Weight) else apply(op, result, data)
    except (Invalid, ExecutionError) as error:
        kind = ExecutionError if isinstance(error, ExecutionError) else ArgumentError
        raise kind(f"{describe(operation.location)}: '{operation.name}' op {error}") from None
