from __future__ import annotations

import math
from collections.abc import Hashable

from devir.dialect.definition.op import OPS, Constraints
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.state import writes_of
from devir.dialect.graph import Graph
from devir.dialect.host import ops
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Constant, Copy, Weight
from devir.dialect.reference import scalar_operation
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Symbol
from devir.dialect.types import is_tensor
from devir.lowering.backends.kernel import Kernel
from devir.lowering.backends.launches import Launches
from devir.lowering.framework.passes import Pass
from devir.lowering.fusion.fusion import Fusion, by_value
from devir.lowering.host.builder import LOWERED, HostBuilder, is_lowered
from devir.lowering.host.in_place import arrange_in_place
from devir.lowering.passes.normalize.resolve_sizes import add_checks, detach_sizes
from devir.runtime.device import Device


class LowerToHost(Pass, name="lower-to-host"):
    """Makes a kernel of each distinct fusion, and each function a host function that launches them.

    A kernel follows its fusion's `devir.schedule`, and chooses for itself what that leaves out.
    The host function checks the arguments' sizes, and then allocates, copies and launches. A result with
    `devir.writes` is copied to its argument at the end, unless scatters can update that in place.
    On a GPU, neighbouring small kernels that read the same result share one launch.
    """

    def run(self, module: Module) -> None:
        kernels: dict[Hashable, Kernel] = {}
        for function in module.functions():
            if not is_lowered(function):
                self._lower(function, module, kernels)

    def _lower(self, function: func.FuncOp, module: Module, kernels: dict[Hashable, Kernel]) -> None:
        host = HostBuilder(Graph(function), module)
        first = function.entry_block.operations[0].operation
        add_checks(host)
        _check_writes(host)
        detach_sizes(host)
        in_place = arrange_in_place(host.graph)
        operations = [operation.operation for operation in function.entry_block]
        host.position, host.location = first, function.location
        _check_arguments(host)
        for argument in filter(is_tensor, function.arguments):
            host.buffers[argument] = host.buffer(ops.ToBuffer(argument), _device(host, argument))
        launches = Launches(host, kernels)
        for operation in operations:
            host.position, host.location = operation, operation.location
            if operation.name == "devir.fused":
                _device(host, operation.results[0])
                launches.add(Fusion(host.graph, operation), in_place.get(operation.results[0]))
                continue
            if any(map(is_tensor, operation.operands)):
                launches.flush()
            if operation.name in OPS:
                _lower_standalone(host, operation)
            elif operation.name == "func.return":
                _return_results(host, operation)
            elif operation.name not in ("devir.dim", "devir.check"):
                scalar_operation(operation)
        function.attributes[LOWERED] = ir.UnitAttr.get()
        host.finish()


def _device(host: HostBuilder, value: ir.Value) -> Device:
    device = host.graph.type_of(value).device
    if device is None or device.index is None:
        remedy = "run --resolve-default-device and --assign-devices first"
        raise CompileError.at(host.location, f"a tensor has no definite device; {remedy}")
    return device


def _check_arguments(host: HostBuilder) -> None:
    signature, arguments = host.graph.signature, host.graph.function.arguments
    origins = signature.origins()

    def quoted(position: int) -> str:
        return repr(signature.names[position].replace("{}", "{ }"))

    for position, (argument, tensor) in enumerate(zip(arguments, signature.types, strict=True)):
        for dim, size in enumerate(tensor.shape):
            if not argument.type.is_dynamic_dim(dim):
                continue
            given, symbol = host.dim(argument, dim), sizes.as_atom(size)
            opening = f"argument {quoted(position)} has size {{}} in dimension {dim}, but"
            if isinstance(symbol, Symbol) and origins[symbol] == (position, dim):
                if symbol.low > 0:
                    least = host.index(int(symbol.low))
                    host.check(
                        "sge", given, least, f"{opening} {symbol} must be at least {symbol.low}", [given]
                    )
                if symbol.high < math.inf:
                    most = host.index(int(symbol.high))
                    host.check(
                        "sle", given, most, f"{opening} {symbol} must be at most {symbol.high}", [given]
                    )
            else:
                used = [origin for name, origin in origins.items() if name in sizes.leaves(size)]
                why = " and ".join(f"dimension {dim} of {quoted(position)}" for position, dim in used)
                message = f"{opening} {{}} is expected" + (f", to fit {why}" if why else "")
                host.check("eq", given, host.index(size), message, [given, host.index(size)])


def _check_writes(host: HostBuilder) -> None:
    graph = host.graph
    host.position, returned = graph.block.operations[-1].operation, graph.returned()
    for position, target in writes_of(graph.function).items():
        new, old = graph.type_of(returned[position]), graph.signature.types[target]
        what = f"result {position} is written to argument {target}"
        if new.dtype is not old.dtype or new.rank != old.rank:
            raise host.error(f"{what}, but it is {new} and not {old}")
        need = Constraints()
        try:
            for dim, sides in enumerate(zip(new.shape, old.shape, strict=True)):
                need.same(*sides, f"{what}, so the sizes of dimension {dim}")
        except Invalid as error:
            raise host.error(str(error)) from None
        for requirement in need.pending:
            host.require(requirement)


def _lower_standalone(host: HostBuilder, operation: ir.Operation) -> None:
    node, device = host.graph.node(operation.result), _device(host, operation.result)
    assert node is not None
    if by_value(host.graph, node.result):
        host.values[node.result] = host.read(host.buffers[node.inputs[0]], node.type.dtype)
        if all(use.owner.operation.parent.name == "devir.fused" for use in node.result.uses):
            return
    if isinstance(node.op, Constant):
        buffer = host.buffer(ops.Constant(node.op.value), device)
    elif isinstance(node.op, Weight):
        buffer = host.buffer(ops.Weight(node.op.key, node.type), device)
    elif isinstance(node.op, Copy):
        buffer = host.allocate(node.type.nbytes, device)
        copy = host.copy(host.buffers[node.inputs[0]], buffer, node.type.nbytes)
        for name in operation.attributes:
            copy.attributes[name] = operation.attributes[name]
    else:
        raise CompileError.at(node.location, f"'{operation.name}' op is not in a kernel; run --fuse first")
    host.buffers[node.result] = buffer


def _return_results(host: HostBuilder, terminator: ir.Operation) -> None:
    function, results = host.graph.function, []
    writes = writes_of(function)
    _write_back(host, {function.arguments[to]: terminator.operands[at] for at, to in writes.items()})
    for position, value in enumerate(terminator.operands):
        if position in writes:
            continue
        if is_tensor(value):
            shape = [host.index(size) for size in host.graph.type_of(value).shape]
            value = host.add(ops.ToTensor(host.buffers[value], shape), value.type).result
        results.append(value)
    host.position = host.create("func.return", [], results).operation
    terminator.erase()
    if writes:
        del function.attributes["res_attrs"]


def _write_back(host: HostBuilder, new_values: dict[ir.Value, ir.Value]) -> None:
    """These copies come after all that can fail, and after every read of the old values."""
    copies = []
    for argument, value in new_values.items():
        source, nbytes = host.buffers[value], host.graph.type_of(argument).nbytes
        if _device(host, value) != _device(host, argument):
            source = host.allocate(nbytes, _device(host, argument))
            host.copy(host.buffers[value], source, nbytes)
        if source != host.buffers[argument]:
            copies.append((source, host.buffers[argument], nbytes))
    for operands in copies:
        host.copy(*operands)
