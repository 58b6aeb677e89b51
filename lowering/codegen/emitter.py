"""Computes the elements of a fusion's values at one point of a loop nest."""

from __future__ import annotations

import copy
import functools
import operator
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Full, Iota
from devir.dialect.ops.indexing import OUT_OF_RANGE, CheckedIndex, Gather
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.views import Concat, Pad, Stored, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Call, Counter, Size
from devir.lowering.codegen.function import Buffer, FunctionBuilder, Parameter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.access import Access, Lookup, counters_in, reads
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType


def parameters_of(fusion: Fusion) -> list[Parameter]:
    """The fault word, the result and the fusion's own parameters. Scalars come as int64 or float64."""
    dtypes = [fusion.graph.type_of(value).dtype for value in (fusion.root.result, *fusion.buffers)]
    scalars = [fusion.graph.type_of(value).dtype for value in fusion.scalars]
    integers = len(fusion.symbols) + sum(not dtype.is_float for dtype in scalars)
    floats = [DType.float64 for dtype in scalars if dtype.is_float]
    return [Buffer(DType.int64), *map(Buffer, dtypes), *[DType.int64] * integers, *floats]


class Emitter:
    """The values of the counters, and the elements that are already computed.

    Inside a vector loop, `lane` is the counter that runs along the vector. It is bound to the first lane's
    position, and `mask` hides the lanes past its end.
    """

    def __init__(self, fusion: Fusion, code: FunctionBuilder, arguments: list[Any]) -> None:
        """`arguments` are as `parameters_of` lists them."""
        self.fusion, self.graph, self.code = fusion, fusion.graph, code
        self.fault_word, self.output, *rest = arguments
        given = iter(rest)
        self.inputs: dict[ir.Value, Any] = {value: next(given) for value in fusion.buffers}
        self.bound: ChainMap[Atom, Value] = ChainMap({symbol: next(given) for symbol in fusion.symbols})
        self.inputs |= {value: next(given).cast(self.graph.type_of(value).dtype) for value in fusion.scalars}
        # Each way that the kernel can fail: the position of the op in the fusion, and a message.
        self.faults: list[tuple[int, str]] = []
        self.lane: Counter | None = None
        self.width = 1
        self.mask: Value | None = None
        # Whether the first lane's position is a multiple of the width.
        self.is_aligned = False
        # The guards that hold in this branch.
        self.assumed: frozenset[Size] = frozenset()
        self.known: ChainMap[Access, Value] = ChainMap()
        # Values that the caller computes, whichever element is asked for.
        self.supplied: dict[ir.Value, Value] = {}
        self._block = ir.InsertionPoint.current.block
        self._integers: ChainMap[tuple[Size, bool], Value] = ChainMap()

    def inner(self, bindings: Mapping[Counter, Value]) -> Emitter:
        """An emitter for a loop's or a branch's body."""
        child = copy.copy(self)
        child._block = ir.InsertionPoint.current.block
        child.bound = self.bound.new_child(dict(bindings.items()))
        child.known, child._integers = self.known.new_child(), self._integers.new_child()
        return child

    def along(
        self, lane: Counter, first: Value, width: int, mask: Value | None = None, is_aligned: bool = False
    ) -> Emitter:
        child = self.inner({lane: first})
        child.lane, child.width, child.mask, child.is_aligned = lane, width, mask, is_aligned
        return child

    def integer(self, size: Size, each_lane: bool = False) -> Value:
        """`size` for the first lane, or for each."""
        if ir.InsertionPoint.current.block != self._block:
            # What a nested block defines is lost on leaving it.
            return self.inner({}).integer(size, each_lane)
        if (size, each_lane) not in self._integers:
            terms = []
            for monomial, factor in sizes.ordered_terms(size):
                parts = [self._atom(atom, each_lane) for atom in monomial]
                parts += [self.code.integer(factor)] if factor != 1 or not parts else []
                terms.append(functools.reduce(operator.mul, sorted(parts, key=lambda part: part.width)))
            terms.sort(key=lambda term: term.width)
            total = functools.reduce(operator.add, terms) if terms else self.code.integer(0)
            self._integers[size, each_lane] = total
        return self._integers[size, each_lane]

    def _atom(self, atom: Atom, each_lane: bool) -> Value:
        if isinstance(atom, Lookup):
            index = self.known[atom.source].cast(DType.int64)
            return self._in_range(index, atom.extent).where(index, 0)
        if not isinstance(atom, Call):
            first = self.bound[atom]
            return first + self.code.lane_numbers(self.width) if each_lane and atom == self.lane else first
        left, right = self.integer(atom.left, each_lane), self.integer(atom.right, each_lane)
        if atom.function != "floordiv":
            return left.least(right) if atom.function == "min" else left.greatest(right)
        if not sizes.at_most(1, atom.right):
            # A size must be what the host made it. With a counter, a zero divisor means an empty loop.
            left = left if counters_in([atom.left]) else (right > 0).where(left, 0)
            right = right.greatest(1)
        if sizes.at_most(0, atom.left):
            return left // right
        sign = left >> 63
        return ((left ^ sign) // right) ^ sign

    def _in_range(self, index: Value, extent: Size) -> Value:
        return (index >= 0) & (index < self.integer(extent))

    def active(self, access: Access, varying: bool) -> Value | None:
        """Where `access` exists, or None for everywhere. `varying` is whether its lanes differ."""
        guards = [guard for guard in access.guards if guard not in self.assumed]
        conditions = [self.integer(guard, each_lane=True) >= 0 for guard in guards]
        conditions += [self.mask] if self.mask and (varying or any(c.width > 1 for c in conditions)) else []
        if not conditions:
            return None
        active = functools.reduce(operator.and_, conditions)
        return active if varying else active.any()

    def locate(self, base: Pointer, access: Access) -> tuple[Pointer, int]:
        """The address of `access` in the dense buffer at `base`, and how many elements it covers."""
        offset = access.offset(self.graph)
        if self.lane not in counters_in([offset]):
            return base + self.integer(offset), 1
        assert self.lane is not None
        if stride_of(offset, self.lane) == 1:
            return base + self.integer(offset), self.width
        return base + self.integer(offset, each_lane=True), self.width

    def load(self, base: Pointer, access: Access) -> Value:
        pointer, width = self.locate(base, access)
        return pointer.load(width, self.active(access, width > 1))

    def store(self, access: Access, value: Value) -> None:
        """Write to the kernel's result."""
        pointer, width = self.locate(self.output, access)
        if value.width > width:  # A dimension of size 1 runs along the vector, so only the first lane exists.
            value = value.shuffle(value, [0])
        pointer.store(value.spread(width), self.active(access, width > 1))

    def element(self, access: Access) -> Value:
        """Any reduction that it needs must be in `known`."""

        def is_leaf(at: Access) -> bool:
            return at in self.known or at.value in self.supplied or self._branches(at)

        for needed in self.fusion.walk(access, is_leaf):
            if needed not in self.known:
                compute = self._chosen if self._branches(needed) else self._compute
                self.known[needed] = self.supplied.get(needed.value) or compute(needed)
        return self.known[access]

    def _branches(self, access: Access) -> bool:
        """Whether it is an element of a concat that has all lanes on one side, though not always the same."""
        node = self.fusion.member(access.value)
        if node is None or not isinstance(node.op, Concat) or not self.assumed.issuperset(access.guards):
            return False
        sides = reads(self.graph, node, access)
        if any(side.is_void or side.guards == access.guards or side.looks_up for side in sides):
            return False
        beyond = sides[1].guards[-1]
        if self.lane not in counters_in([beyond]):
            return True
        assert self.lane is not None
        rest = sizes.terms(beyond - self.lane.expr).values()
        return self.is_aligned and stride_of(beyond, self.lane) == 1 and not any(n % self.width for n in rest)

    def _chosen(self, access: Access) -> Value:
        """Computes only the side of a concat that the lanes are on."""
        node = self.fusion.member(access.value)
        assert node is not None
        sides = reads(self.graph, node, access)
        varies = self.lane in access.counters()
        result = self.code.variable(
            self.code.constant(0, node.type.dtype).spread(self.width if varies else 1)
        )
        for side in sides:
            with self.code.when(self.integer(side.guards[-1]) >= 0):
                branch = self.inner({})
                branch.assumed = self.assumed.union(side.guards)
                result.set(branch.element(side))
        return result.get()

    def _compute(self, access: Access) -> Value:
        node = self.fusion.member(access.value)
        if access.is_void:
            return self.code.constant(0, self.graph.type_of(access.value).dtype)
        if node is None:
            given = self.inputs[access.value]
            return given if isinstance(given, Value) else self.load(given, access)
        op, dtype = node.op, node.type.dtype
        needs = reads(self.graph, node, access)
        inputs = [self.known[needed] for needed in needs]
        self.code.fault = functools.partial(self._fault, node, access)
        if isinstance(op, Pointwise):
            steps = op.conversions([self.graph.type_of(value) for value in node.inputs], dtype)
            converted = (functools.reduce(Value.cast, each, x) for x, each in zip(inputs, steps, strict=True))
            return op.element(*converted).cast(dtype)
        if isinstance(op, View | Stored):
            return inputs[0]
        if isinstance(op, Pad):
            inside = [
                self.integer(guard, each_lane=True) >= 0 for guard in needs[0].guards[len(access.guards) :]
            ]
            return functools.reduce(operator.and_, inside).where(inputs[0], 0) if inside else inputs[0]
        if isinstance(op, Concat):
            boundary = self.graph.type_of(node.inputs[0]).shape[op.dim]
            if needs[0].is_void or needs[1].is_void:
                return inputs[needs[0].is_void]
            return (self.integer(access.index[op.dim] - boundary, each_lane=True) < 0).where(*inputs)
        if isinstance(op, Gather):
            extent = self.graph.type_of(node.inputs[0]).shape[op.dim]
            self.code.fault(~self._in_range(inputs[0].cast(DType.int64), extent), OUT_OF_RANGE)
            return inputs[1]
        if isinstance(op, CheckedIndex):
            index = inputs[0].cast(DType.int64)
            index = (index < 0).where(index + self.integer(op.size), index) if op.wrap else index
            self.code.fault(~self._in_range(index, op.size), OUT_OF_RANGE)
            return index
        if isinstance(op, Iota):
            return self.integer(access.index[op.dim], each_lane=True).cast(dtype)
        assert isinstance(op, Full), op
        return self._scalar(node.inputs[0], dtype)

    def _scalar(self, value: ir.Value, dtype: DType) -> Value:
        if (known := self.graph.constant(value)) is not None:
            return self.code.constant(known, dtype)
        return (self.inputs.get(value) or self.integer(self.graph.size_of(value))).cast(dtype)

    def _fault(self, node: Node, access: Access, failed: Value, message: str) -> None:
        active = self.active(access, varying=True)
        self.fail(node, failed & active if active else failed, message)

    def fail(self, node: Node, failed: Value, message: str) -> None:
        """Make the call raise `message` if any lane has `failed`. The kernel goes on."""
        fault = self.fusion.nodes.index(node), message
        if fault not in self.faults:
            self.faults.append(fault)
        with self.code.when(failed.any()):
            self.fault_word.store(self.faults.index(fault) + 1)


def coordinates(emitter: Emitter, position: Value, extents: Sequence[Size]) -> list[Value]:
    found = []
    for extent in reversed(extents[1:]):
        found.append(position % emitter.integer(extent))
        position = position // emitter.integer(extent)
    return [position, *reversed(found)][: len(extents)]


def stride_of(offset: Size, counter: Counter) -> Size | None:
    """How far `offset` moves with each step of `counter`, or None if that varies."""
    looked_up = (leaf.expr for leaf in sizes.leaves(offset) if isinstance(leaf, Lookup))
    return None if counter in counters_in(looked_up) else sizes.coefficient(offset, counter)


def known_stride(offset: Size, counter: Counter) -> Size:
    """For an input that fusion left in place because its stride is constant."""
    stride = stride_of(offset, counter)
    assert stride is not None, offset
    return stride
