"""Converts a function: its signature, its sizes and checks, and each of its ops."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import to_attribute
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import arith, func, ir
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.dialect.types import device_of, from_mlir, is_tensor
from devir.lowering.codegen.value import emit
from devir.lowering.linalg.body import Body, require, signless
from devir.lowering.linalg.ops import convert
from devir.lowering.linalg.tensors import DEVICE, TensorBuilder, tensor_type


def convert_function(function: func.FuncOp, module: Module) -> None:
    """Replace it by its conversion. It must have no calls and no composite ops."""
    for dialect in ("cf", "linalg", "tensor"):
        function.context.get_dialect_descriptor(dialect)  # This loads it.
    with function.location, ir.InsertionPoint(function):
        converted = _declared_like(function)
        with ir.InsertionPoint(converted.add_entry_block()):
            _Converter(Graph(function), module, converted).run()
    function.erase()
    # Element code is written without knowing which of its sizes and positions it will use.
    for operation in reversed(nested_operations(converted.operation)):
        is_pure = operation.name.startswith(("arith.", "linalg.index", "tensor.dim"))
        if is_pure and all(next(iter(result.uses), None) is None for result in operation.results):
            operation.erase()


def _plain(mlir_type: ir.Type) -> ir.Type:
    if not isinstance(mlir_type, ir.RankedTensorType):
        return mlir_type
    return tensor_type(from_mlir(mlir_type).shape, from_mlir(mlir_type).dtype)


def _declared_like(function: func.FuncOp) -> func.FuncOp:
    """The devices move from the types to attributes, which upstream's tools accept without the dialect."""
    inputs, results = function.type.inputs, function.type.results
    converted = func.FuncOp(function.name.value, (list(map(_plain, inputs)), list(map(_plain, results))))
    for name in set(function.attributes) - {"function_type"}:
        converted.attributes[_neutral(name)] = function.attributes[name]
    for listing, types in (("arg_attrs", inputs), ("res_attrs", results)):
        given = function.attributes.get(listing) or [()] * len(types)
        converted.attributes[listing] = ir.ArrayAttr.get(list(map(_with_device, given, types)))
    return converted


def _neutral(attribute: str) -> str:
    """devir's verifier would hold its own attributes against the types that upstream's passes make."""
    return re.sub(r"^devir\.", "program.", attribute)


def _with_device(attributes: Sequence[ir.NamedAttribute], mlir_type: ir.Type) -> ir.Attribute:
    entries = {_neutral(entry.name): entry.attr for entry in attributes}
    if (device := device_of(mlir_type)) is not None:
        entries[DEVICE] = ir.StringAttr.get(str(device))
    return ir.DictAttr.get(entries)


class _Converter:
    def __init__(self, graph: Graph, module: Module, converted: func.FuncOp) -> None:
        self.graph, self.converted = graph, converted
        self.values: dict[ir.Value, ir.Value] = {}
        self.opaque = {value: atom for atom, value in graph.opaque.items()}
        self.top = Body({}, self.values)
        self.data_of = OpBuilder(graph, module.weights).data_of

    def run(self) -> None:
        for old, new in zip(self.graph.function.arguments, self.converted.arguments, strict=True):
            self._define(old, new)
        self._read_sizes()
        *body, terminator = (operation.operation for operation in self.graph.block)
        for operation in body:
            with operation.location:
                self._convert(operation)
        returned = zip(terminator.operands, self.converted.type.results, strict=True)
        func.ReturnOp([_cast(self.values[value], stated) for value, stated in returned])

    def _read_sizes(self) -> None:
        """Give each symbol its value, and check what the signature says of the sizes."""
        top, signature, arguments = self.top, self.graph.signature, self.converted.arguments

        def dim(position: int, dim: int) -> ir.Value:
            return emit("tensor.dim", ir.IndexType.get(), arguments[position], top.index(dim))

        origins = signature.origins()
        for symbol, origin in origins.items():
            top.atoms[symbol] = dim(*origin)
            for predicate, bound, side in (("sge", symbol.low, "least"), ("sle", symbol.high, "most")):
                if bound != (0 if side == "least" else math.inf):
                    holds = top.compare(predicate, symbol.expr, int(bound))
                    require(holds, f"{symbol} must be at {side} {bound}")
        for position, (name, tensor) in enumerate(zip(signature.names, signature.types, strict=True)):
            for at, size in enumerate(tensor.shape):
                if arguments[position].type.is_dynamic_dim(at) and (position, at) not in origins.values():
                    agrees = arith.cmpi(arith.CmpIPredicate.eq, dim(position, at), top.index(size))
                    require(agrees, f"dimension {at} of {name} must be {size}")

    def _convert(self, operation: ir.Operation) -> None:
        name, results = operation.name, list(operation.results)
        if results and (node := self.graph.node(results[0])):
            self.values[node.result] = self._tensor(node)
        elif name == "devir.check":
            condition, *shown = operation.operands
            message = operation.attributes["message"].value
            for value in shown:
                message = message.replace("{}", str(self.graph.size_of(value)), 1)
            require(self.values[condition], message)
        elif results and isinstance(results[0].type, ir.IndexType) and results[0] not in self.opaque:
            self.values[results[0]] = self.top.index(self.graph.size_of(results[0]))
        elif name.startswith("arith.") and not any(map(is_tensor, results)):
            clone = operation.clone()
            for position, operand in enumerate(operation.operands):
                clone.operands[position] = self.values[operand]
            for old, new in zip(results, clone.results, strict=True):
                self._define(old, new)
        else:
            remedy = "use devir's ops for tensors and arith's for scalars, and convert before --lower-to-host"
            raise CompileError.at(operation.location, f"'{name}' op cannot be converted to linalg; {remedy}")

    def _define(self, old: ir.Value, new: ir.Value) -> None:
        self.values[old] = new
        if old in self.opaque:
            self.top.atoms[self.opaque[old]] = new

    def _tensor(self, node: Node) -> ir.Value:
        builder = TensorBuilder(self.graph, self.top, node.type.device)
        if (data := self.data_of(node.result)) is None:
            return convert(builder, node)
        value = to_attribute(data.view(signless(node.type.dtype).numpy))
        return builder.create("arith.constant", value.type, [], value=value)


def _cast(value: ir.Value, stated: ir.Type) -> ir.Value:
    """A stated `?` may be a size that is known."""
    return value if value.type == stated else emit("tensor.cast", stated, value)
