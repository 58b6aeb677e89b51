"""The scalar code inside a `linalg.generic` or a loop, and the size arithmetic around them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from devir.dialect.definition.access import Access, Lookup
from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import arith, ir, scf
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Call, Size
from devir.dialect.types import element_type
from devir.lowering.codegen.function import FunctionBuilder
from devir.lowering.codegen.value import Value, emit, register_type
from devir.runtime.dtypes import DType


def signless(dtype: DType) -> DType:
    """The arith dialect has no unsigned types, so a `ui8` travels as an `i8`."""
    return DType.int8 if dtype is DType.uint8 else dtype


def upstream_type(dtype: DType) -> ir.Type:
    return element_type(signless(dtype))


def require(condition: ir.Value, message: str) -> None:
    ir.Operation.create("cf.assert", [], [condition], {"msg": ir.StringAttr.get(message)})


class Body(FunctionBuilder):
    """Gives an op's own element code what a back end's builder would. It belongs to one block."""

    def __init__(self, atoms: Mapping[Atom, ir.Value], values: Mapping[ir.Value, ir.Value]) -> None:
        """`atoms` has the `index` of each symbol and counter, and `values` what each value has become."""
        self.atoms, self.values = dict(atoms), values
        self.known: dict[Access, Value] = {}
        self.fault = lambda failed, message: require((~failed).value, message)
        self._indices: dict[Size, ir.Value] = {}

    def inner(self, counters: Mapping[Atom, ir.Value]) -> Body:
        body = Body(self.atoms | dict(counters), self.values)
        body.known, body._indices = dict(self.known), dict(self._indices)
        return body

    def function(self, name: str, *operands: Value) -> Value:
        if name != "fmod" and not ir.Context.current.is_registered_operation(f"math.{name}"):
            remedy = "write it with other ops, or leave it out of the converted function"
            raise CompileError.at(ir.Location.current, f"the math dialect has no '{name}'; {remedy}")
        return super().function(name, *operands)

    def widened(self, value: Value) -> Value:
        return Value(
            self, emit("arith.extf", register_type(DType.float32), self.unwrap(value)), DType.float32
        )

    def narrowed(self, value: Value, dtype: DType) -> Value:
        return self.wrap(emit("arith.truncf", upstream_type(dtype), value.value), dtype)

    def wrap(self, scalar: ir.Value, dtype: DType) -> Value:
        """Element code holds a 16-bit float as its bits, and an `index` as an `i64`."""
        if isinstance(scalar.type, ir.IndexType):
            scalar = arith.index_cast(register_type(dtype), scalar)
        return Value(self, _bitcast(scalar, register_type(dtype)), dtype)

    def unwrap(self, value: Value) -> ir.Value:
        return _bitcast(value.value, upstream_type(value.dtype))

    def size(self, size: Size) -> Value:
        return self.wrap(self.index(size), DType.int64)

    def index(self, size: Size) -> ir.Value:
        if size not in self._indices:
            self._indices[size] = self._computed(size)
        return self._indices[size]

    def _computed(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return arith.constant(ir.IndexType.get(), size)
        if (atom := sizes.as_atom(size)) is not None:
            return self._atom(atom)
        terms = []
        for monomial, factor in sizes.ordered_terms(size):
            factors = [self.index(atom.expr) for atom in monomial]
            factors += [self.index(factor)] if factor != 1 or not factors else []
            terms.append(functools.reduce(arith.muli, factors))
        return functools.reduce(arith.addi, terms)

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Lookup):
            position = self.known[atom.source].cast(DType.int64)
            inside = (position >= 0) & (position < self.size(atom.extent))
            return arith.index_cast(ir.IndexType.get(), inside.where(position, 0).value)
        if not isinstance(atom, Call):
            return self.atoms[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.function != "floordiv":
            return (arith.minsi if atom.function == "min" else arith.maxsi)(left, right)
        if not sizes.at_most(1, atom.right):  # Dividing a size by zero gives zero.
            left = arith.select(self.compare("eq", atom.right, 0), self.index(0), left)
            right = arith.maxsi(right, self.index(1))
        return (arith.divui if sizes.at_most(0, atom.left) else arith.floordivsi)(left, right)

    def compare(self, predicate: str, left: Size, right: Size) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate[predicate], self.index(left), self.index(right))

    def extract(self, tensor: ir.Value, index: Sequence[Size], dtype: DType) -> Value:
        return self.wrap(emit("tensor.extract", upstream_type(dtype), tensor, *map(self.index, index)), dtype)

    def read(self, access: Access, dtype: DType) -> Value:
        """The element, or zero where it does not exist."""
        if access not in self.known:
            self.known[access] = self.constant(0, dtype) if access.is_void else self._guarded(access, dtype)
        return self.known[access]

    def _guarded(self, access: Access, dtype: DType) -> Value:
        tensor = self.values[access.value]
        if not access.guards:
            return self.extract(tensor, access.index, dtype)
        exists = functools.reduce(arith.andi, (self.compare("sge", guard, 0) for guard in access.guards))
        choice = scf.IfOp(exists, [upstream_type(dtype)], has_else=True)
        with ir.InsertionPoint(choice.then_block):
            scf.YieldOp([self.unwrap(self.inner({}).extract(tensor, access.index, dtype))])
        with ir.InsertionPoint(choice.else_block):
            scf.YieldOp([self.unwrap(self.constant(0, dtype))])
        return self.wrap(choice.result, dtype)


def _bitcast(scalar: ir.Value, wanted: ir.Type) -> ir.Value:
    if scalar.type == wanted:
        return scalar
    if isinstance(scalar.owner, arith.BitcastOp) and scalar.owner.in_.type == wanted:
        return scalar.owner.in_
    return arith.bitcast(wanted, scalar)
