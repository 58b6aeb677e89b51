"""Writes the host function: the buffers, copies and launches that the runtime executes."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.structural import StructuralOp
from devir.dialect.diagnostics import CompileError, describe
from devir.dialect.graph import Graph
from devir.dialect.host import ops
from devir.dialect.host.attributes import KernelSymbol
from devir.dialect.host.ops import device_holding
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import DYNAMIC, TensorType, device_attribute
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.plan.routine import Routine

# The unit attribute of a function that is in host form.
LOWERED = "devir.lowered"

# A buffer and its bytes.
SizedBuffer = tuple[ir.Value, Size]


def is_lowered(function: func.FuncOp) -> bool:
    return LOWERED in function.attributes


def buffer_type(device: Device) -> ir.Type:
    return ir.MemRefType.get([DYNAMIC], ir.IntegerType.get_signless(8), memory_space=device_attribute(device))


def kernel_module_name(device_type: str) -> str:
    return f"{device_type}_kernels"


def find_kernels(module: Module, device_type: str) -> ir.Operation | None:
    """The nested module that holds a device type's kernels."""
    symbols, name = ir.SymbolTable(module.mlir.operation), kernel_module_name(device_type)
    found = symbols[name].operation if name in symbols else None
    if found is not None and found.name not in ("builtin.module", "gpu.module"):
        raise CompileError.at(found.location, f"the name @{name} is kept for the kernels; rename this")
    return found


def kernel_name(fusion: Fusion, kernels: ir.Operation) -> str:
    """After its most telling ops, for profiles."""
    telling = [node.op for node in fusion.nodes if node.op.cost and not isinstance(node.op, Cast)] or [
        fusion.root.op
    ]
    chosen = sorted(telling, key=lambda op: (hasattr(op, "element"), -op.cost))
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

    def add(self, op: StructuralOp, *result_types: ir.Type) -> ir.Operation:
        with self.inserting():
            operation = op.create(*result_types)
            self.graph.learn(operation)
        return operation

    def kernels(self, device_type: str, kind: str = "builtin.module") -> ir.Operation:
        found = find_kernels(self.module, device_type)
        if found is None:
            name = {"sym_name": ir.StringAttr.get(kernel_module_name(device_type))}
            found = ir.Operation.create(
                kind, attributes=name, regions=1, ip=ir.InsertionPoint(self.module.mlir.body)
            )
            found.regions[0].blocks.append()
        return found.operation

    def buffer(self, op: ops.HostOp, device: Device) -> ir.Value:
        """Add an op whose result is a buffer."""
        return self.add(op, buffer_type(device)).result

    def allocate(self, nbytes: Size, device: Device) -> ir.Value:
        return self.buffer(ops.Alloc(self.index(nbytes)), device)

    def temporary(self, tensor: TensorType, when: Size = 1) -> SizedBuffer:
        """Room for `tensor`, or none at the sizes for which `when` is 0."""
        assert tensor.device is not None
        return self.allocate(tensor.nbytes * when, tensor.device), tensor.nbytes * when

    def copy(self, source: ir.Value, target: ir.Value, nbytes: Size) -> ir.Operation:
        return self.add(ops.Copy(source, target, self.index(nbytes)))

    def sized(self, tensor: ir.Value) -> SizedBuffer:
        return self.buffers[tensor], self.graph.type_of(tensor).nbytes

    def launch(
        self,
        kernel: str,
        geometry: Sequence[Size],
        fusion: Fusion,
        writes: Sequence[SizedBuffer],
        faults: Sequence[tuple[int, str]],
        scratch: Sequence[SizedBuffer] = (),
    ) -> ir.Operation:
        """The kernel is given `writes`, then the buffers `scratch`, and then the fusion's parameters."""
        reads, device = [*scratch, *map(self.sized, fusion.buffers)], device_holding(writes[0][0])
        integers, floats = self.scalar_arguments(fusion)
        failing = [(fusion.nodes[position], message) for position, message in faults]
        launch = ops.Launch(
            writes=[buffer for buffer, _ in writes],
            reads=[buffer for buffer, _ in reads],
            extents=[self.index(nbytes) for _, nbytes in (*writes, *reads) if device.type.has_streams],
            integers=integers,
            floats=floats,
            geometry=[self.index(size) for size in geometry],
            kernel=KernelSymbol(kernel_module_name(str(device.type)), kernel),
            faults=tuple(
                f"{describe(node.location)}: '{node.op.full_name}' op: {text}" for node, text in failing
            ),
        )
        return self.add(launch)

    def call_library(self, routine: Routine) -> ir.Operation:
        """The routine holds buffers and sizes."""
        bound = routine.mapped(
            lambda operand: operand if isinstance(operand, ir.Value) else self.index(operand)
        )
        return self.add(ops.LibraryCall.calling(bound))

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
        return self.add(
            ops.ReadScalar(buffer, dtype), (ir.F64Type if dtype.is_float else ir.IndexType).get()
        ).result
