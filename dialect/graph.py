"""A function as the compiler sees it: every op decoded, and every `?` a symbolic expression."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from devir.dialect.definition import codec
from devir.dialect.definition.access import Access, Input
from devir.dialect.definition.op import OPS, Constraints, Op, Requirement, fields_of
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.signature import Signature
from devir.dialect.mlir import func, ir
from devir.dialect.ops.views import Pad, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Size, Symbol
from devir.dialect.types import ScalarType, TensorType, from_mlir

_INDEX_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": sizes.minimum,
    "arith.maxsi": sizes.maximum,
    "arith.floordivsi": sizes.floordiv,
    "arith.ceildivsi": sizes.ceildiv,
}


@dataclass(eq=False)
class Node:
    """An operation that is declared in `OPS`."""

    operation: ir.Operation
    op: Op
    arity: int
    result: ir.Value
    type: TensorType
    requirements: list[Requirement]

    @property
    def inputs(self) -> list[ir.Value]:
        return list(self.operation.operands)[: self.arity]

    @property
    def location(self) -> ir.Location:
        return self.operation.location


class Graph:
    """Stays right under edits that go through an `OpBuilder`. Needs the function's context to be current."""

    def __init__(self, function: func.FuncOp) -> None:
        self.function = function
        self.block = function.entry_block
        self._types: dict[ir.Value, TensorType] = {}
        self._sizes: dict[ir.Value, Size] = {}
        self._nodes: dict[ir.Value, Node] = {}
        self._analysed: dict[Hashable, Node] = {}
        # Integers that are not a polynomial of the arguments' sizes, each with the value that holds it.
        self.opaque: dict[Atom, ir.Value] = {}
        try:
            self.signature = Signature.read(function)
        except Invalid as error:
            raise CompileError.at(function.location, str(error)) from None
        for argument, name, tensor in zip(
            function.arguments, self.signature.names, self.signature.types, strict=True
        ):
            self.declare(argument, name, tensor)
        for operation in self.block:
            self.learn(operation.operation)

    def type_of(self, value: ir.Value) -> TensorType:
        return self._types[value]

    def size_of(self, value: ir.Value) -> Size:
        """The expression for an `index` value."""
        return self._sizes[value]

    def node(self, value: ir.Value) -> Node | None:
        """The node that defines `value`; None for an argument, a scalar or an op of another kind."""
        return self._nodes.get(value)

    def nodes(self, block: ir.Block | None = None) -> list[Node]:
        """Those of the function's own block, or of `block`, in order."""
        operations = self.block if block is None else block
        return [self._nodes[op.result] for op in operations if op.operation.name in OPS]

    def returned(self) -> list[ir.Value]:
        return list(self.block.operations[-1].operands)

    def constant(self, scalar: ir.Value) -> bool | int | float | None:
        """The value of a scalar, if it is known."""
        if isinstance(size := self._sizes.get(scalar), int):
            return size
        if (
            isinstance(scalar, ir.OpResult)
            and scalar.owner.name == "arith.constant"
            and self.is_scalar(scalar)
        ):
            return scalar.owner.attributes["value"].value
        return None

    def declare(self, value: ir.Value, name: str, tensor: TensorType) -> None:
        """Record a value that nothing is known about beyond its type."""
        self.alias(value, tensor)
        if isinstance(value.type, ir.IndexType):
            # The suffix cannot occur in the name of an argument's size.
            symbol = Symbol(f"{name}#{len(self.opaque)}", -math.inf)
            self.opaque[symbol], self._sizes[value] = value, symbol.expr

    def alias(self, value: ir.Value, tensor: TensorType, size: Size | None = None) -> None:
        # MLIR reuses the memory of erased ops, so a new value may look like an old one.
        self._types[value] = tensor
        self._nodes.pop(value, None)
        self._sizes.pop(value, None)
        if size is not None:
            self._sizes[value] = size

    def add(self, node: Node) -> None:
        self.alias(node.result, node.type)
        self._nodes[node.result] = node

    def learn(self, operation: ir.Operation) -> None:
        """Analyse an operation whose operands are known."""
        name = operation.name
        try:
            if name in OPS:
                self.add(self._node_of(operation))
            elif name == "devir.fused":
                *body, last = operation.regions[0].blocks[0]
                for inner in body:
                    self.learn(inner.operation)
                for result, yielded in zip(operation.results, last.operands, strict=True):
                    self.alias(result, self._types[yielded])
            elif (size := self._computed_size(operation)) is not None:
                self.alias(operation.result, from_mlir(operation.result.type), size)
            else:
                for result in operation.results:
                    self.declare(result, "value", from_mlir(result.type))
        except Invalid as error:
            raise CompileError.at(operation.location, f"'{name}' op {error}") from None

    def _node_of(self, operation: ir.Operation) -> Node:
        """A model's layers repeat their ops, so each distinct one is analysed once."""
        name, attributes, result = operation.name, operation.attributes, operation.result
        fields = (attributes.get(field.name) for field in fields_of(OPS[name]))
        operands = ((self._types[value], self._sizes.get(value)) for value in operation.operands)
        if (like := self._analysed.get(key := (name, result.type, *fields, *operands))) is None:
            (op, inputs), need = codec.decode(operation, self.size_of), Constraints()
            tensor = codec.result_type(op, [self._types[value] for value in inputs], result.type, need)
            like = self._analysed[key] = Node(operation, op, len(inputs), result, tensor, need.pending)
        return Node(operation, like.op, like.arity, result, like.type, like.requirements)

    def _computed_size(self, operation: ir.Operation) -> Size | None:
        if len(operation.results) != 1 or not isinstance(operation.result.type, ir.IndexType):
            return None
        name, operands = operation.name, list(operation.operands)
        if name == "arith.constant":
            return operation.attributes["value"].value
        if name == "arith.index_cast":
            known: Any = self.constant(operands[0])
            return known if type(known) is int else None
        if name == "devir.dim":
            return self._types[operands[0]].shape[operation.attributes["dim"].value]
        if name not in _INDEX_ARITHMETIC:
            return None
        left, right = map(self.size_of, operands)
        if "div" in name and not sizes.at_most(0, right):
            return None
        size = _INDEX_ARITHMETIC[name](left, right)
        return size if sizes.is_manageable(size) else None

    def is_scalar(self, value: ir.Value) -> bool:
        return isinstance(self._types[value], ScalarType)

    def reads(self, node: Node, access: Access) -> list[Access]:
        """The elements of the node's tensor inputs that the element `access` of its result needs."""
        inputs = (Input(value, self._types[value], access) for value in node.inputs)
        return node.op.reads(access.index, *(x for x in inputs if not isinstance(x.type, ScalarType)))

    def is_one_to_one(self, node: Node, value: ir.Value) -> bool:
        return node.op.is_one_to_one(node.type, self._types[value])

    def view_chain(self, access: Access, padded: bool = False) -> Iterator[Access]:
        """`access`, and then where it leads through each view in turn, and with `padded` through each pad."""
        yield access
        while (node := self.node(access.value)) and isinstance(node.op, View | Pad if padded else View):
            (access,) = self.reads(node, access)
            yield access
