"""Creates and replaces ops in a function, keeping its `Graph` up to date."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from devir.dialect.builders.array import Array, Operand
from devir.dialect.constants import INLINE_LIMIT, Data, Weights, weight_origin
from devir.dialect.definition import codec
from devir.dialect.definition.op import OPS, Constraints, Op, Requirement
from devir.dialect.definition.structural import STRUCTURAL_OPS
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.signature import sync_type
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import arith, ext, ir
from devir.dialect.ops import creation, views
from devir.dialect.ops.pointwise import conditions
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Call, Expr, Size, Symbol
from devir.dialect.types import ScalarType, TensorType, element_type, promote, promote_dtypes
from devir.runtime.device import Device
from devir.runtime.dtypes import DType

_INDEX = ScalarType((), DType.int64)
# A size can double in length with each op.
_MAX_SIZE_LENGTH = 50 * sizes.MAX_LENGTH
_CALLS = {"floordiv": "arith.floordivsi", "min": "arith.minsi", "max": "arith.maxsi"}


class OpBuilder:
    """New ops go before `position`, on `device` (None leaves them open), with the location `location`."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph = graph
        self.weights = weights
        self.position: ir.Operation = graph.block.operations[-1].operation
        self.device: Device | None = None
        self.location: ir.Location = graph.function.location
        self.made: list[Node] = []
        # Size arithmetic gathers at the top of the function, where every op can see it.
        self._indices: dict[Size, ir.Value] = {}
        self._last_index: ir.Operation | None = None
        self._origins: dict[Symbol, tuple[int, int]] = {}

    def move_to(self, node: Node) -> None:
        """Write what is to replace `node`."""
        self.position, self.device, self.location = node.operation, node.type.device, node.location

    @contextlib.contextmanager
    def inserting(self) -> Iterator[None]:
        with self.location, ir.InsertionPoint(self.position):
            yield

    @contextlib.contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Put the ops that are made inside the block on `device`."""
        previous, self.device = self.device, None if device is None else Device.of(device)
        try:
            yield
        finally:
            self.device = previous

    def error(self, message: str) -> CompileError:
        with self.inserting():
            return CompileError.at(ir.Location.current, message)

    def wrap(self, value: ir.Value) -> Array:
        return Array(self, value, self.graph.type_of(value))

    def emit(self, op: Op, *inputs: Array, dtype: DType | None = None) -> Array:
        """Add `op`. `dtype` is a result dtype that it admits in place of the inferred one."""
        if any(array.builder.graph is not self.graph for array in inputs):
            raise self.error("a value from another builder was used; make all values with one builder")
        need = Constraints()
        try:
            inferred = codec.infer(op, [array.type for array in inputs], need)
        except Invalid as error:
            raise self.error(f"'{op.full_name}' op {error}") from None
        if any(isinstance(size, Expr) and size.length > _MAX_SIZE_LENGTH for size in inferred.shape):
            remedy = "give the symbolic sizes a min, so that slices need no clamping"
            raise self.error(f"'{op.full_name}' op has a size whose expression is too long; {remedy}")
        tensor = TensorType(inferred.shape, dtype or inferred.dtype, self.device)
        with self.inserting():
            result = codec.encode(op, [array.value for array in inputs], tensor, self.index)
        self.made.append(Node(result.owner.operation, op, len(inputs), result, tensor, need.pending))
        self.graph.add(self.made[-1])
        return Array(self, result, tensor)

    def create(
        self, name: str, results: Sequence[ir.Type], operands: Sequence[ir.Value], **attributes: Any
    ) -> Any:
        """Add an operation that is not in `OPS`."""
        with self.inserting():
            operation = ir.Operation.create(name, results, operands, attributes)
            self.graph.learn(operation.operation)
        return operation

    def scalar(self, value: Operand) -> Array:
        """A Python number or a size, as a builtin scalar."""
        if isinstance(value, Array):
            return value
        with self.inserting():
            if isinstance(value, Expr):
                return self.wrap(self.index(value))
            dtype = self._type_of(value).dtype
            if dtype is DType.int64 and not -(2**63) <= value < 2**63:
                raise self.error(f"the integer {value} does not fit in int64; write it as a float")
            kind, number = (ir.FloatAttr, float(value)) if dtype.is_float else (ir.IntegerAttr, int(value))
            attribute = kind.get(element_type(dtype), number)
            return self.wrap(self.create("arith.constant", [attribute.type], [], value=attribute).result)

    def full(self, shape: Sequence[Size], value: Operand, dtype: Any = None) -> Array:
        dtype = DType.of(dtype or promote([self._type_of(value)]))
        return self.emit(creation.Full(tuple(shape), dtype), self.scalar(value))

    def iota(self, shape: Sequence[Size], dim: int = 0, dtype: Any = DType.int64) -> Array:
        return self.emit(creation.Iota(tuple(shape), DType.of(dtype), dim))

    def constant(self, data: Data, name: str | None = None) -> Array:
        """`data` as a weight if it is large and has a name, else written in the IR."""
        if name is None or data.size <= INLINE_LIMIT:
            return self.emit(creation.Constant(np.array(data)))
        return self.emit(creation.Weight(self.weights.add(name, data), data.shape, DType.of(data.dtype)))

    def derived_constant(self, data: Data, *sources: ir.Value) -> Array:
        """What is made from a weight stays outside the IR, and what is not stays inside."""
        key = self.derived_key(sources, "folded")
        return self.constant(data, key and self.weights.unused_name(key))

    def derived_key(self, sources: Sequence[ir.Value], how: str) -> str | None:
        """For data that is made from `sources`, after the first of them that is a weight."""
        ops = (node.op for node in map(self.graph.node, sources) if node)
        key = next((op.key for op in ops if isinstance(op, creation.Weight)), None)
        return key and f"{weight_origin(key)}#{how}"

    def data_of(self, value: ir.Value) -> Data | None:
        """The data of a constant or weight."""
        node = self.graph.node(value)
        if node is None or not isinstance(node.op, creation.Constant | creation.Weight):
            return None
        if isinstance(node.op, creation.Constant):
            return node.op.value
        try:
            return node.op.reference(node.type, self.weights)
        except Invalid as error:
            raise CompileError.at(node.location, f"'devir.weight' op {error}") from None

    def pointwise(self, op: Pointwise, *operands: Operand) -> Array:
        """Add `op`, making a rank-0 tensor of each scalar in a way that keeps PyTorch's promotion."""
        if op.takes_scalars:
            return self.emit(op, *map(self.scalar, operands))
        types = [self._type_of(operand) for operand in operands]
        try:
            dtype = op.result_dtype(types)
        except Invalid as error:
            raise self.error(f"'{op.full_name}' op {error}") from None
        inputs = [
            self.full((), operand, steps[0] if steps else tensor.dtype)
            if isinstance(tensor, ScalarType)
            else operand
            for operand, tensor, steps in zip(operands, types, op.conversions(types, dtype), strict=True)
        ]
        return self.emit(op, *inputs, dtype=dtype)  # type: ignore[arg-type]

    def where(self, condition: Operand, a: Operand, b: Operand) -> Array:
        return self.pointwise(conditions.Where(), condition, a, b)

    def concat(self, arrays: Sequence[Array], dim: int = 0) -> Array:
        if not arrays:
            raise self.error("concat needs at least one tensor")
        dtype = functools.reduce(promote_dtypes, (array.dtype for array in arrays))
        op, parts = views.Concat(arrays[0].axis(dim)), [array.cast(dtype) for array in arrays]
        while len(parts) > 1:
            pairs = [parts[at : at + 2] for at in range(0, len(parts), 2)]
            parts = [self.emit(op, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
        return parts[0]

    def require(self, requirement: Requirement) -> None:
        """Add a check that runs when the program is called."""
        with self.inserting():
            sides = [self.index(requirement.left), self.index(requirement.right)]
            self.check(requirement.predicate, sides[0], sides[1], requirement.message, sides)

    def check(
        self, predicate: str, left: ir.Value, right: ir.Value, message: str, shown: Sequence[ir.Value]
    ) -> None:
        with self.inserting():
            holds = arith.cmpi(getattr(arith.CmpIPredicate, predicate), left, right)
            self.graph.learn(holds.owner.operation)
            self.create("devir.check", [], [holds, *shown], message=ir.StringAttr.get(message))

    def dim(self, value: ir.Value, dim: int) -> ir.Value:
        with self.inserting():
            return self.create(
                "devir.dim", [ir.IndexType.get()], [value], dim=codec.integer_attribute(dim)
            ).result

    def index(self, size: Size) -> ir.Value:
        """`size` as an `index` value."""
        if size in self._indices:
            return self._indices[size]
        atom = sizes.as_atom(size)
        if atom in self.graph.opaque:
            return self.graph.opaque[atom]
        with self.inserting():
            operation = ir.Operation.create(*self._index_recipe(size)).operation
        self.graph.alias(operation.result, _INDEX, size)
        if self.graph.opaque.keys().isdisjoint(sizes.leaves(size)):
            if self._last_index is None:
                operation.move_before(self.graph.block.operations[0])
            else:
                operation.move_after(self._last_index)
            self._last_index, self._indices[size] = operation, operation.result
        return operation.result

    def _index_recipe(self, size: Size) -> tuple[str, list[ir.Type], list[ir.Value], dict[str, ir.Attribute]]:
        index, atom = [ir.IndexType.get()], sizes.as_atom(size)
        if isinstance(size, int):
            if not -(2**63) <= size < 2**63:
                raise self.error(
                    f"a size needs the integer {size}, which does not fit in int64; use smaller sizes"
                )
            return "arith.constant", index, [], {"value": ir.IntegerAttr.get(index[0], size)}
        if isinstance(atom, Call):
            return _CALLS[atom.function], index, [self.index(atom.left), self.index(atom.right)], {}
        if atom is not None:
            if atom not in self._origins:  # A builder's signature grows.
                self._origins = self.graph.signature.origins()
            origin = self._origins.get(atom) if isinstance(atom, Symbol) else None
            if origin is None:
                raise self.error(f"size {atom} has no value here; it must be a dimension of an argument")
            argument = self.graph.function.arguments[origin[0]]
            return "devir.dim", index, [argument], {"dim": codec.integer_attribute(origin[1])}
        ordered = sizes.ordered_terms(size)
        monomial, factor = ordered[0]
        if half := len(ordered) // 2:
            last = sizes.total(c * sizes.product(atom.expr for atom in m) for m, c in ordered[-half:])
            return "arith.addi", index, [self.index(size - last), self.index(last)], {}
        parts: list[Size] = [atom.expr for atom in monomial] + ([] if factor == 1 else [factor])
        return "arith.muli", index, [self.index(sizes.product(parts[:-1])), self.index(parts[-1])], {}

    def replace(self, node: Node, new: Array) -> None:
        """Redirect the uses of `node`, which stays until `finish`."""
        node.result.replace_all_uses_with(new.value)

    def finish(self) -> None:
        """Erase what has no use, and bring the function's type up to date. The builder is spent."""
        erase_unused(operation.operation for operation in self.graph.block)
        sync_type(self.graph.function)

    def _type_of(self, operand: Operand) -> TensorType:
        if isinstance(operand, Array):
            return operand.type
        if isinstance(operand, bool | np.bool_):
            return ScalarType((), DType.bool)
        if isinstance(operand, int | np.integer | Expr):
            return _INDEX
        if isinstance(operand, float | np.floating):
            return replace(_INDEX, dtype=DType.float64)
        raise self.error(f"a {type(operand).__name__} is not a value; use a number, or make a constant of it")


def is_pure(operation: ir.Operation) -> bool:
    """Whether it matters only through its results."""
    name = operation.name
    if name in STRUCTURAL_OPS:
        return ext.Pure in STRUCTURAL_OPS[name].traits
    return name in OPS or name.startswith("arith.")


def erase_unused(operations: Iterable[ir.Operation]) -> None:
    """Erase those that are pure and have no use, from the last on, and then what only they used."""
    pending = dict.fromkeys(operations)
    while pending:
        operation, _ = pending.popitem()
        if all(next(iter(result.uses), None) is None for result in operation.results) and is_pure(operation):
            pending.update(
                (value.owner.operation, None)
                for value in operation.operands
                if isinstance(value, ir.OpResult)
            )
            operation.erase()
