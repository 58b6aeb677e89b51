"""Turns a lowered module into what the runtime executes."""

from __future__ import annotations

import difflib
import functools
from typing import Any

from devir.dialect.constants import Weights, from_attribute
from devir.dialect.diagnostics import CompileError, Invalid, describe
from devir.dialect.function.signature import Signature
from devir.dialect.function.state import states_of
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.structure import message_parts, stated_dtype, stated_stream
from devir.dialect.reference import scalar_operation
from devir.dialect.symbolic import sizes
from devir.dialect.types import device_of, from_mlir, is_tensor
from devir.lowering.backends.interface import backend_for
from devir.lowering.budget.request import read_budgets
from devir.lowering.host.builder import find_kernels
from devir.lowering.host.effects import effects_of, host_operations, maker_of
from devir.lowering.host.provenance import read_notes
from devir.runtime import plan
from devir.runtime.device import CPU, Device, DeviceType
from devir.runtime.dtypes import DType


def export(module: Module) -> plan.Executable:
    with module.editing():
        exporter = _Exporter(module)
        host = exporter.run()
        cpu, cuda = (backend_for(kind).compile(module) for kind in (DeviceType.CPU, DeviceType.CUDA))
        notes = read_notes(exporter.function, exporter.origins, exporter.slots)
        return plan.Executable(
            host, cpu, dict(exporter.weights), cuda, notes, read_budgets(exporter.function)
        )


def _device(buffer: ir.Value) -> Device:
    device = device_of(buffer.type)
    if device is None or device.index is None:
        raise Invalid("needs a definite device")
    return device


def _written_arguments(function: func.FuncOp) -> set[ir.Value]:
    effects = filter(None, map(effects_of, host_operations(function)))
    buffers = (buffer for each in effects for buffer in each.writes)
    return {buffer.owner.operands[0] for buffer in buffers if maker_of(buffer) == "devir_host.import"}


def _faults(launch: ir.Operation) -> tuple[str, ...]:
    faults = launch.attributes.get("faults", [])
    if not isinstance(faults, list | ir.ArrayAttr) or not all(isinstance(f, ir.StringAttr) for f in faults):
        raise Invalid("needs a list of strings as its faults")
    return tuple(fault.value for fault in faults)


def _launchable(module: Module, device_type: DeviceType) -> set[str]:
    """The names of the kernels, without their helpers and the functions that they only declare."""
    kernels = find_kernels(module, str(device_type))
    if kernels is None:
        return set()
    return {
        operation.attributes["sym_name"].value
        for operation in (each.operation for each in kernels.regions[0].blocks[0])
        if _is_kernel(operation)
    }


def _is_kernel(operation: ir.Operation) -> bool:
    if operation.name == "gpu.func":
        # The builder sets one of these attributes, and the parser the other.
        return "gpu.kernel" in operation.attributes or "kernel" in operation.attributes
    if operation.name not in ("func.func", "llvm.func") or not operation.regions[0].blocks:
        return False
    linkage = operation.attributes.get("llvm.linkage" if operation.name == "func.func" else "linkage")
    return linkage is None or "external" in str(linkage)


class _Exporter:
    """It has a method for each op of the host function, which is given the op and its operands' slots."""

    def __init__(self, module: Module) -> None:
        self.module, self.function = module, module.entry()
        self.slots: dict[ir.Value, plan.Slot] = {}
        self.count = plan.FAULT_SLOT + 1
        self.bindings: list[plan.Binding] = []
        self.steps: list[plan.Step] = []
        self.origins: dict[int, ir.Operation] = {}  # of each step
        self.results: dict[ir.Value, plan.Result] = {}
        self.weights = Weights()
        self.events: set[int] = set()
        self.kernels = {kind: _launchable(module, kind) for kind in DeviceType}

    def define(self, value: ir.Value) -> plan.Slot:
        self.slots[value], self.count = self.count, self.count + 1
        return self.slots[value]

    def run(self) -> plan.Plan:
        arguments, states, written = [], states_of(self.function), _written_arguments(self.function)
        for value, name in zip(self.function.arguments, Signature.read(self.function).names, strict=True):
            stated = from_mlir(value.type)
            if value.arg_number in states:
                self._state(value, name, states[value.arg_number])
                continue
            shape = tuple(size if isinstance(size, int) else None for size in stated.shape)
            arguments.append(
                plan.Argument(self.define(value), name, stated.dtype, shape, stated.device, value in written)
            )
        *body, terminator = (operation.operation for operation in self.function.entry_block)
        for operation in body:
            dialect, _, name = operation.name.partition(".")
            method = getattr(self, f"on_{name}", None) if dialect in ("devir", "devir_host") else None
            try:
                (method or self.on_scalar)(operation, *(self.slots[value] for value in operation.operands))
            except Invalid as error:
                raise CompileError.at(operation.location, f"'{operation.name}' op {error}") from None
            if len(self.steps) > len(self.origins):
                self.origins[len(self.origins)] = operation
        if any(is_tensor(value) and value not in self.results for value in terminator.operands):
            problem = "a host function must make each tensor that it returns with 'devir_host.export'"
            raise CompileError.at(terminator.location, problem)
        results = tuple(
            self.results[value]
            if is_tensor(value)
            else plan.Result(self.slots[value], from_mlir(value.type).dtype, (), None)
            for value in terminator.operands
        )
        name = self.function.name.value
        return plan.Plan(name, self.count, tuple(arguments), results, tuple(self.bindings), tuple(self.steps))

    def _state(self, argument: ir.Value, name: str, key: str | None) -> None:
        stated = from_mlir(argument.type)
        try:
            device = _device(argument)
            if key is not None:
                data = Weight(key, stated.shape, stated.dtype).reference(stated, self.module.weights)
                key = self.weights.add(key, data)
                self.bindings.append(plan.Weight(self.count, key, CPU))
                self.count += 1
        except Invalid as error:
            raise CompileError.at(self.function.location, f"the state '{name}' {error}") from None
        self.bindings.append(
            plan.State(self.define(argument), name, sizes.example(stated.nbytes), device, key)
        )

    def on_scalar(self, operation: ir.Operation, *operands: plan.Slot) -> None:
        key = scalar_operation(operation)
        slot = self.define(operation.result)
        if key == "constant":
            self.bindings.append(plan.Literal(slot, operation.attributes["value"].value))
        else:
            self.bindings.append(plan.Arithmetic(slot, key, operands))

    def on_dim(self, operation: ir.Operation, _: plan.Slot) -> None:
        if not isinstance(operation.operands[0], ir.BlockArgument):
            raise Invalid("must read an argument in a host function")
        position, dim = operation.operands[0].arg_number, operation.attributes["dim"].value
        if not operation.operands[0].type.is_dynamic_dim(dim):
            self.bindings.append(
                plan.Literal(self.define(operation.result), operation.operands[0].type.shape[dim])
            )
            return
        self.bindings.append(plan.Dim(self.define(operation.result), position, dim))

    def on_check(self, operation: ir.Operation, condition: plan.Slot, *shown: plan.Slot) -> None:
        first, *rest = message_parts(operation)
        where = "" if first.startswith("argument ") else f"{describe(operation.location)}: "
        self.bindings.append(plan.Check(condition, (where + first, *rest), shown))

    def on_import(self, operation: ir.Operation, tensor: plan.Slot) -> None:
        self.slots[operation.result] = tensor

    def on_export(self, operation: ir.Operation, buffer: plan.Slot, *shape: plan.Slot) -> None:
        self.slots[operation.result] = buffer
        stated = from_mlir(operation.result.type)
        self.results[operation.result] = plan.Result(buffer, stated.dtype, shape, stated.device)

    def _resident(self, operation: ir.Operation, name: str, data: Any) -> None:
        name = self.weights.add(name, data)
        self.bindings.append(plan.Weight(self.define(operation.result), name, _device(operation.result)))

    def on_constant(self, operation: ir.Operation) -> None:
        self._resident(
            operation, self.weights.unused_name("#constant"), from_attribute(operation.attributes["value"])
        )

    def on_weight(self, operation: ir.Operation) -> None:
        key, stated = operation.attributes["key"].value, from_mlir(operation.attributes["type"].value)
        self._resident(
            operation, key, Weight(key, stated.shape, stated.dtype).reference(stated, self.module.weights)
        )

    def on_arena(self, operation: ir.Operation, nbytes: plan.Slot) -> None:
        self.bindings.append(plan.Arena(self.define(operation.result), nbytes, _device(operation.result)))

    def on_view(self, operation: ir.Operation, arena: plan.Slot, offset: plan.Slot) -> None:
        self.bindings.append(plan.View(self.define(operation.result), arena, offset))

    def on_alloc(self, operation: ir.Operation, nbytes: plan.Slot) -> None:
        self.steps.append(plan.Allocate(self.define(operation.result), nbytes, _device(operation.result)))

    def on_copy(
        self, operation: ir.Operation, source: plan.Slot, target: plan.Slot, nbytes: plan.Slot
    ) -> None:
        devices = _device(operation.operands[0]), _device(operation.operands[1])
        self.steps.append(plan.Copy(source, target, nbytes, *devices, describe(operation.location)))

    def on_record(self, operation: ir.Operation) -> None:
        event = operation.attributes["event"].value
        if event in self.events:
            raise Invalid(f"records event {event} again; give each record a number of its own")
        self.events.add(event)
        self.steps.append(plan.Record(event, stated_stream(operation)))

    def on_wait(self, operation: ir.Operation) -> None:
        event = operation.attributes["event"].value
        if event not in self.events:
            raise Invalid(f"waits for event {event}, which no earlier op records")
        self.steps.append(plan.Wait(event, stated_stream(operation)))

    def _kernel(self, launch: ir.Operation, device_type: DeviceType) -> str:
        name, known = launch.attributes["kernel"].value, self.kernels[device_type]
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            remedy = f"name one that is, such as '{nearest[0]}'" if nearest else "lower the source again"
            raise Invalid(f"runs '{name}', which is not a kernel of @{device_type}_kernels; {remedy}")
        return name

    def on_launch(
        self, operation: ir.Operation, items: plan.Slot, grain: plan.Slot, *arguments: plan.Slot
    ) -> None:
        kernel, where = self._kernel(operation, DeviceType.CPU), describe(operation.location)
        self.steps.append(plan.CpuLaunch(kernel, items, grain, arguments, _faults(operation), where))

    def on_gpu_launch(self, operation: ir.Operation, blocks: plan.Slot, *operands: plan.Slot) -> None:
        count = sum(isinstance(value.type, ir.MemRefType) for value in operation.operands)
        launch = plan.CudaLaunch(
            kernel=self._kernel(operation, DeviceType.CUDA),
            device=_device(operation.operands[1]),
            grid=(blocks, self.one, self.one),
            block=(operation.attributes["threads"].value, 1, 1),
            arguments=operands[:count] + operands[2 * count :],
            extents=operands[count : 2 * count],
            faults=_faults(operation),
            location=describe(operation.location),
        )
        self.steps.append(launch)

    @functools.cached_property
    def one(self) -> plan.Slot:
        self.bindings.append(plan.Literal(self.count, 1))
        self.count += 1
        return self.count - 1

    def on_gemm(self, operation: ir.Operation, *operands: plan.Slot) -> None:
        def matrices(dtype: DType, buffer: plan.Slot, extent: plan.Slot, *layout: plan.Slot) -> plan.Matrices:
            return plan.Matrices(buffer, extent, dtype, *layout)

        m, n, k, batch = operands[:4]
        dtype = stated_dtype(operation)
        c = matrices(dtype.compute if "unrounded" in operation.attributes else dtype, *operands[4:9])
        a, b = (matrices(dtype, *operands[at : at + 5]) for at in (9, 14))
        transpose_a, transpose_b = (operation.attributes[f"transpose_{name}"].value for name in "ab")
        device, where = _device(operation.operands[4]), describe(operation.location)
        self.steps.append(plan.Gemm(device, m, n, k, batch, a, b, c, transpose_a, transpose_b, where))

    def on_read_integer(self, operation: ir.Operation, source: plan.Slot) -> None:
        self.steps.append(plan.Read(self.define(operation.result), source, stated_dtype(operation)))

    on_read_float = on_read_integer
