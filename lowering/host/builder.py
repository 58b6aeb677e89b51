"""Writes the host function: the buffers, copies and launches that the runtime executes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.diagnostics import CompileError, describe
from devir.dialect.graph import Graph
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Full
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Stored, View
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import DYNAMIC, device_attribute
from devir.lowering.codegen.loop_nest import cost_of
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.device import Device
from devir.runtime.dtypes import DType

# The unit attribute of a function that is in host form.
LOWERED = "devir.lowered"


def is_lowered(function: func.FuncOp) -> bool:
    return LOWERED in function.attributes


def buffer_type(device: Device) -> ir.Type:
    return ir.MemRefType.get([DYNAMIC], ir.IntegerType.get_signless(8), memory_space=device_attribute(device))


def find_kernels(module: Module, device_type: str) -> ir.Operation | None:
    """The nested module that holds a device type's kernels."""
    symbols, name = ir.SymbolTable(module.mlir.operation), f"{device_type}_kernels"
    found = symbols[name].operation if name in symbols else None
    if found is not None and found.name not in ("builtin.module", "gpu.module"):
        raise CompileError.at(found.location, f"the name @{name} is kept for the kernels; rename this")
    return found


def kernel_name(fusion: Fusion, kernels: ir.Operation) -> str:
    """After its most telling ops, for profiles."""
    telling = [node.op for node in fusion.nodes if not isinstance(node.op, View | Stored | Full | Cast)] or [
        fusion.root.op
    ]
    chosen = sorted(telling, key=lambda op: (hasattr(op, "element"), -cost_of(op)))
    names = list(dict.fromkeys(op.name.removeprefix("packed_") for op in chosen))[:3]
    return f"k{len(kernels.regions[0].blocks[0].operations)}_{'_'.join(names)}"


class HostBuilder(OpBuilder):
    def __init__(self, graph: Graph, module: Module) -> None:
        super().__init__(graph, module.weights)
        self.module = module
        # The buffer that holds each tensor.
        self.buffers: dict[ir.Value, ir.Value] = {}
        # The scalar that holds each tensor that kernels take by value.
        self.values: dict[ir.Value, ir.Value] = {}

    def create(self, name: str, *args: Any, **attributes: Any) -> Any:
        self.latest = super().create(name, *args, **attributes)
        return self.latest

    def kernels(self, device_type: str, kind: str = "builtin.module") -> ir.Operation:
        found = find_kernels(self.module, device_type)
        if found is None:
            name = {"sym_name": ir.StringAttr.get(f"{device_type}_kernels")}
            found = ir.Operation.create(
                kind, attributes=name, regions=1, ip=ir.InsertionPoint(self.module.mlir.body)
            )
            found.regions[0].blocks.append()
        return found.operation

    def buffer(self, name: str, device: Device, *operands: ir.Value, **attributes: Any) -> ir.Value:
        """Add the op `devir_host.<name>`, whose result is a buffer."""
        return self.create(f"devir_host.{name}", [buffer_type(device)], operands, **attributes).result

    def allocate(self, nbytes: Size, device: Device) -> ir.Value:
        return self.buffer("alloc", device, self.index(nbytes))

    def launch(
        self,
        op_name: str,
        kernel: str,
        counts: Sequence[Size],
        fusion: Fusion,
        output: ir.Value,
        faults: Sequence[tuple[int, str]],
    ) -> ir.Operation:
        """`counts` are the op's leading operands, and the fusion's parameters follow."""
        buffers = [output, *(self.buffers[value] for value in fusion.buffers)]
        integers, floats = self.scalar_arguments(fusion)
        segments = [1] * len(counts) + [len(buffers), len(integers), len(floats)]
        return self.create(
            op_name,
            [],
            [*map(self.index, counts), *buffers, *integers, *floats],
            kernel=ir.StringAttr.get(kernel),
            faults=fault_messages(fusion, faults),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get(segments),
        )

    def scalar_arguments(self, fusion: Fusion) -> tuple[list[ir.Value], list[ir.Value]]:
        """The integers and the floats that follow a kernel's buffers."""
        integers, floats = [self.index(symbol.expr) for symbol in fusion.symbols], []
        for value in fusion.scalars:
            dtype = self.graph.type_of(value).dtype
            if dtype.is_float:
                floats.append(self.values.get(value, value))
            elif value in self.values:
                integers.append(self.values[value])
            else:
                cast = "arith.index_castui" if dtype is DType.bool else "arith.index_cast"
                integers.append(self.create(cast, [ir.IndexType.get()], [value]).result)
        return integers, floats

    def read(self, buffer: ir.Value, dtype: DType) -> ir.Value:
        """The one element of a CPU buffer."""
        kind, result = ("float", ir.F64Type.get()) if dtype.is_float else ("integer", ir.IndexType.get())
        stated = ir.StringAttr.get(dtype.name)
        return self.create(f"devir_host.read_{kind}", [result], [buffer], dtype=stated).result


def fault_messages(fusion: Fusion, faults: Sequence[tuple[int, str]]) -> ir.Attribute:
    failing = [(fusion.nodes[position], message) for position, message in faults]
    messages = [f"{describe(node.location)}: '{node.op.full_name}' op: {text}" for node, text in failing]
    return ir.ArrayAttr.get([ir.StringAttr.get(message) for message in messages])
