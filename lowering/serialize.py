"""Turns a lowered module into what the runtime executes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from devir.dialect.constants import Weights
from devir.dialect.definition.structural import structural_op
from devir.dialect.diagnostics import CompileError, Invalid, describe
from devir.dialect.function.signature import Signature
from devir.dialect.function.state import state_names, states_of
from devir.dialect.host import ops
from devir.dialect.host.ops import device_holding, maker_of
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.structure import Check, Dim
from devir.dialect.reference import scalar_operation
from devir.dialect.symbolic import sizes
from devir.dialect.types import from_mlir, is_tensor
from devir.lowering.backends.interface import backend_for
from devir.lowering.budget.request import read_budgets
from devir.lowering.host.builder import find_kernels, kernel_module_name
from devir.lowering.host.effects import host_ops
from devir.lowering.host.provenance import example_bytes, provenance_of
from devir.lowering.placement.layers.attributes import read_forecast
from devir.runtime import plan
from devir.runtime.device import CPU, DeviceType


def serialize(module: Module) -> plan.Executable:
    with module.editing():
        weights, kernels = Weights(), {kind: _launchable(module, kind) for kind in DeviceType.all()}
        entries = module.entries()
        plans = tuple(_Serializer(function, module.weights, weights, kernels).run() for function in entries)
        # The CPU's code includes the thread pool, which a C program starts even if there are no kernels.
        code = {
            str(kind): backend_for(str(kind)).compile(module)
            for kind, names in kernels.items()
            if names or kind is DeviceType.CPU
        }
        return plan.Executable(plans, code, dict(weights), read_budgets(entries[0]))


def _launchable(module: Module, device_type: DeviceType) -> set[str]:
    """The names of the kernels, without their helpers and the functions that they only declare."""
    kernels = find_kernels(module, str(device_type))
    operations = [] if kernels is None else [each.operation for each in kernels.regions[0].blocks[0]]
    return {operation.attributes["sym_name"].value for operation in operations if _is_kernel(operation)}


def _is_kernel(operation: ir.Operation) -> bool:
    if operation.name == "gpu.func":
        # The builder sets one of these attributes, and the parser the other.
        return "gpu.kernel" in operation.attributes or "kernel" in operation.attributes
    if operation.name not in ("func.func", "llvm.func") or not operation.regions[0].blocks:
        return False
    linkage = operation.attributes.get("llvm.linkage" if operation.name == "func.func" else "linkage")
    return linkage is None or "external" in str(linkage)


class _Serializer:
    """Gives each value of one host function a slot, and makes each op a binding or a step."""

    def __init__(
        self, function: func.FuncOp, given: Weights, used: Weights, kernels: dict[DeviceType, set[str]]
    ) -> None:
        self.function, self.given, self.used, self.kernels = function, given, used, kernels
        self.slots: dict[ir.Value, plan.Slot] = {}
        self.count = plan.FAULT_SLOT + 1
        self.bindings: list[plan.Binding] = []
        self.results: dict[ir.Value, plan.Result] = {}
        self.events: set[int] = set()
        self.view_bytes: dict[plan.Slot, int] = {}

    def run(self) -> plan.Plan:
        signature = Signature.read(self.function)
        arguments = self._arguments(signature)
        *body, terminator = self.function.entry_block
        steps = self._steps(body)
        if any(is_tensor(value) and value not in self.results for value in terminator.operands):
            problem = f"a host function must make each tensor that it returns with '{ops.ToTensor.name}'"
            raise CompileError.at(terminator.location, problem)
        results = tuple(
            self.results.get(value) or plan.Result(self.slots[value], from_mlir(value.type).dtype, (), None)
            for value in terminator.operands
        )
        streams = filter(None, (op.runs_in() for _, op in host_ops(self.function)))
        examples = plan.Examples(
            tuple(
                tuple(max(sizes.example(size), 0) for size in each.shape)
                for each in signature.types[: len(arguments)]
            ),
            {symbol.name: symbol.example for symbol in signature.origins()},
            self.view_bytes,
            {str(stream.device): stream.device for stream in streams},
            read_forecast(self.function),
        )
        name = self.function.name.value
        return plan.Plan(name, self.count, arguments, results, tuple(self.bindings), steps, examples)

    def _define(self, value: ir.Value | None) -> plan.Slot:
        self.count += 1
        if value is not None:
            self.slots[value] = self.count - 1
        return self.count - 1

    def _slots(self, values: Iterable[ir.Value]) -> tuple[plan.Slot, ...]:
        return tuple(self.slots[value] for value in values)

    def _arguments(self, signature: Signature) -> tuple[plan.Argument, ...]:
        makers = (maker_of(buffer) for _, op in host_ops(self.function) for buffer in op.written_buffers())
        written = {maker.tensor for maker in makers if isinstance(maker, ops.ToBuffer)}
        keys, names, arguments = states_of(self.function), state_names(self.function), []
        for position, (value, name) in enumerate(zip(self.function.arguments, signature.names, strict=True)):
            if position in keys:
                self._state(value, names[position], keys[position])
                continue
            stated = from_mlir(value.type)
            shape = tuple(size if isinstance(size, int) else None for size in stated.shape)
            arguments.append(
                plan.Argument(self._define(value), name, stated.dtype, shape, stated.device, value in written)
            )
        return tuple(arguments)

    def _state(self, argument: ir.Value, name: str, key: str | None) -> None:
        stated = from_mlir(argument.type)
        try:
            device = device_holding(argument)
            if key is not None:
                key = self.used.add(
                    key, Weight(key, stated.shape, stated.dtype).reference(stated, self.given)
                )
                self.bindings.append(plan.Weight(self._define(None), key, CPU))
        except Invalid as error:
            raise CompileError.at(self.function.location, f"the state '{name}' {error}") from None
        self.bindings.append(
            plan.State(self._define(argument), name, sizes.example(stated.nbytes), device, key)
        )

    def _steps(self, operations: Iterable[ir.OpView]) -> tuple[plan.Step, ...]:
        steps = []
        for operation in (each.operation for each in operations):
            try:
                translated = self._translate(operation)
            except Invalid as error:
                raise CompileError.at(operation.location, f"'{operation.name}' op {error}") from None
            if isinstance(translated, plan.Step):
                steps.append(translated)
            elif translated is not None:
                self.bindings.append(translated)
        return tuple(steps)

    def _translate(self, operation: ir.Operation) -> plan.Binding | plan.Step | None:
        op, slots = structural_op(operation), self.slots
        match op:
            case Dim():
                return self._dim(op, self._define(operation.result))
            case Check():
                first, *rest = op.parts
                where = "" if first.startswith("argument ") else f"{describe(operation.location)}: "
                return plan.Check(slots[op.condition], (where + first, *rest), self._slots(op.shown))
            case ops.ToBuffer():
                slots[operation.result] = slots[op.tensor]
            case ops.ToTensor():
                stated = from_mlir(operation.result.type)
                result = plan.Result(slots[op.buffer], stated.dtype, self._slots(op.sizes), stated.device)
                self.results[operation.result], slots[operation.result] = result, result.slot
            case ops.ReadOnly():
                name = op.key if isinstance(op, ops.Weight) else self.used.unused_name("#constant")
                name = self.used.add(name, op.data(self.given))
                return plan.Weight(self._define(operation.result), name, device_holding(operation.result))
            case ops.Alloc() | ops.Arena():
                kind = plan.Allocate if isinstance(op, ops.Alloc) else plan.Arena
                return kind(
                    self._define(operation.result), slots[op.nbytes], device_holding(operation.result)
                )
            case ops.View():
                view = plan.View(self._define(operation.result), slots[op.arena], slots[op.offset])
                self.view_bytes[view.slot] = example_bytes(operation)
                return view
            case ops.ReadScalar():
                return plan.ReadScalar(self._define(operation.result), slots[op.source], op.dtype)
            case ops.Copy() | ops.Launch() | ops.LibraryCall():
                return self._work(op, operation)
            case ops.Record() | ops.Wait():
                return self._event(op)
            case ops.CheckFaults():
                return plan.CheckFaults()
            case ops.Graph():
                return plan.Graph(self._steps(operation.regions[0].blocks[0]))  # type: ignore[arg-type]
            case _:
                key, slot = scalar_operation(operation), self._define(operation.result)
                if key == "constant":
                    return plan.Literal(slot, operation.attributes["value"].value)
                return plan.Arithmetic(slot, key, self._slots(operation.operands))
        return None

    def _dim(self, op: Dim, slot: plan.Slot) -> plan.Binding:
        if not isinstance(op.tensor, ir.BlockArgument):
            raise Invalid("must read an argument in a host function")
        if op.tensor.type.is_dynamic_dim(op.dim):
            return plan.Dim(slot, op.tensor.arg_number, op.dim)
        return plan.Literal(slot, op.tensor.type.shape[op.dim])

    def _event(self, op: ops.Record | ops.Wait) -> plan.Step:
        if isinstance(op, ops.Wait):
            if op.event not in self.events:
                raise Invalid(f"waits for event {op.event}, which no earlier op records")
            return plan.Wait(op.event, op.stream)
        if op.event in self.events:
            raise Invalid(f"records event {op.event} again; give each record a number of its own")
        self.events.add(op.event)
        return plan.Record(op.event, op.stream)

    def _work(self, op: ops.Copy | ops.Launch | ops.LibraryCall, operation: ir.Operation) -> plan.Step:
        origin = describe(operation.location), provenance_of(operation)
        if isinstance(op, ops.Copy):
            source, target, nbytes = self._slots((op.source, op.target, op.nbytes))
            return plan.Copy(
                source,
                target,
                nbytes,
                device_holding(op.source),
                device_holding(op.target),
                *origin,
                op.background,
            )
        if isinstance(op, ops.LibraryCall):
            return plan.LibraryCall(op.bound().mapped(self.slots.__getitem__), op.device, *origin)
        self._check_kernel(op)
        return plan.Launch(
            kernel=op.kernel.name,
            device=op.device,
            geometry=self._slots(op.geometry),
            writes=self._slots(op.writes),
            reads=self._slots(op.reads),
            extents=self._slots(op.extents),
            scalars=self._slots((*op.integers, *op.floats)),
            faults=op.faults,
            location=origin[0],
            provenance=origin[1],
        )

    def _check_kernel(self, op: ops.Launch) -> None:
        known, holder = self.kernels[op.device.type], kernel_module_name(str(op.device.type))
        if op.kernel.module != holder or op.kernel.name not in known:
            nearest = difflib.get_close_matches(op.kernel.name, known, n=1, cutoff=0)
            remedy = f"name one that is, such as '{nearest[0]}'" if nearest else "lower the source again"
            raise Invalid(f"runs {op.kernel}, which is not a kernel of @{holder}; {remedy}")
