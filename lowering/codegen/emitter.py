"""Computes the elements of a fusion's values at one point of a loop nest."""

from __future__ import annotations

import copy
import functools
import operator
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, Self

from devir.dialect.definition.access import Access, Lookup, counters_in, stride_of
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.views import Concat
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Call, Counter, Size
from devir.lowering.codegen.function import Buffer, FunctionBuilder, Parameter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType


def parameters_of(fusion: Fusion) -> list[Parameter]:
    """The fault word, the results and the fusion's own parameters. Scalars come as int64 or float64."""
    dtypes = [
        fusion.graph.type_of(value).dtype
        for value in (*(node.result for node in fusion.results), *fusion.buffers)
    ]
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
        given = iter(arguments)
        self.fault_word = next(given)
        self.outputs: dict[ir.Value, Pointer] = {node.result: next(given) for node in fusion.results}
        self.output = self.outputs[fusion.root.result]
        self.inputs: dict[ir.Value, Any] = {value: next(given) for value in fusion.buffers}
        self.bound: ChainMap[Atom, Value] = ChainMap({symbol: next(given) for symbol in fusion.symbols})
        self.inputs |= {value: next(given).cast(self.graph.type_of(value).dtype) for value in fusion.scalars}
        # Each way that the kernel can fail: the position of the op in the fusion, and a message.
        self.faults: list[tuple[int, str]] = []
        self._nodes = fusion.nodes
        self.lane: Counter | None = None
        self.width = 1
        self.mask: Value | None = None
        # Whether the first lane's position is a multiple of the width.
        self.is_aligned = False
        # The guards that hold in this branch.
        self.assumed: frozenset[Size] = frozenset()
        self.known: ChainMap[Access, Value] = ChainMap()
        self._block = ir.InsertionPoint.current.block
        self._integers: ChainMap[tuple[Size, bool], Value] = ChainMap()

    def inner(self, bindings: Mapping[Counter, Value]) -> Self:
        """An emitter for a loop's or a branch's body."""
        child = copy.copy(self)
        child._block = ir.InsertionPoint.current.block
        child.bound = self.bound.new_child(dict(bindings.items()))
        child.known, child._integers = self.known.new_child(), self._integers.new_child()
        return child

    def of_part(self, part: Fusion, buffers: Mapping[ir.Value, Pointer] | None = None) -> Self:
        """An emitter for some of the fusion's ops. `buffers` hold the values that pass between the parts."""
        child = self.inner({})
        child.fusion, child.inputs = part, self.inputs | dict(buffers or {})
        child.outputs = self.outputs | dict(buffers or {})
        child.output = child.outputs[part.root.result]
        return child

    def along(
        self, lane: Counter, first: Value, width: int, mask: Value | None = None, is_aligned: bool = False
    ) -> Self:
        child = self.inner({lane: first})
        child.lane, child.width, child.mask, child.is_aligned = lane, width, mask, is_aligned
        return child

    def integer(self, size: Size, each_lane: bool = False) -> Value:
        """`size` for the first lane, or for each."""
        if ir.InsertionPoint.current.block != self._block:
            # What a nested block defines is lost on leaving it.
            return self.inner({}).integer(size, each_lane)
        if (size, each_lane) not in self._integers:
            # Terms may wrap around in a narrow dtype, and their sum is still right.
            terms, dtype = [], self.index_dtype(size)
            for monomial, factor in sizes.ordered_terms(size):
                parts = [self._atom(atom, each_lane).cast(dtype) for atom in monomial]
                parts += [self.code.integer(factor).cast(dtype)] if factor != 1 or not parts else []
                terms.append(functools.reduce(operator.mul, sorted(parts, key=lambda part: part.width)))
            terms.sort(key=lambda term: term.width)
            total = functools.reduce(operator.add, terms) if terms else self.code.integer(0)
            self._integers[size, each_lane] = total.cast(DType.int64)
        return self._integers[size, each_lane]

    def index_dtype(self, *operands: Size) -> DType:
        """The dtype for arithmetic on these. What `integer` gives is int64 in any case."""
        return DType.int64

    def _atom(self, atom: Atom, each_lane: bool) -> Value:
        if isinstance(atom, Lookup):
            index = self.known[atom.source].cast(DType.int64)
            return ((index >= 0) & (index < self.integer(atom.extent))).where(index, 0)
        if not isinstance(atom, Call):
            first = self.bound[atom]
            return first + self.code.lane_numbers(self.width) if each_lane and atom == self.lane else first
        dtype = self.index_dtype(atom.left, atom.right)
        left, right = (self.integer(side, each_lane).cast(dtype) for side in (atom.left, atom.right))
        if atom.function != "floordiv":
            return left.least(right) if atom.function == "min" else left.greatest(right)
        if not sizes.at_most(1, atom.right):
            # A size must be what the host made it. With a counter, a zero divisor means an empty loop.
            left = left if counters_in([atom.left]) else (right > 0).where(left, 0)
            right = right.greatest(1)
        if sizes.at_most(0, atom.left):
            return left // right
        sign = left >> (8 * dtype.itemsize - 1)
        return ((left ^ sign) // right) ^ sign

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
        # All lanes may still have one address, where only the guards of a looked-up index vary.
        scattered = base + self.integer(offset, each_lane=True)
        return scattered, scattered.width

    def load(self, base: Pointer, access: Access) -> Value:
        pointer, width = self.locate(base, access)
        return pointer.load(width, self.active(access, width > 1))

    def store(self, access: Access, value: Value) -> None:
        """Write to one of the kernel's results."""
        pointer, width = self.locate(self.outputs[access.value], access)
        if value.width > width:  # A dimension of size 1 runs along the vector, so only the first lane exists.
            value = value.shuffle(value, [0])
        pointer.store(value.spread(width), self.active(access, width > 1))

    def store_results(self, root: Access) -> None:
        """Compute and write the element `root` of the first result, and with it those of the others."""
        for access in self.fusion.stores(root):
            self.store(access, self.element(access))

    def store_epilogue(self, root: Access, *values: Value) -> None:
        """The same, from the anchor's element or, with a gate, from the one in each half."""
        at = self.inner({})
        for access, value in zip(self.fusion.anchor_elements(root), values, strict=True):
            at.known[access] = value.cast(self.graph.type_of(access.value).dtype)
        at.store_results(root)

    def element(self, access: Access) -> Value:
        """Any reduction that it needs must be in `known`."""

        def is_leaf(at: Access) -> bool:
            return at in self.known or self._branches(at)

        for needed in self.fusion.walk(access, is_leaf):
            if needed not in self.known:
                compute = self._chosen if self._branches(needed) else self._compute
                self.known[needed] = compute(needed)
        return self.known[access]

    def _branches(self, access: Access) -> bool:
        """Whether it is an element of a concat that has all lanes on one side, though not always the same."""
        node = self.fusion.member(access.value)
        if node is None or not isinstance(node.op, Concat) or not self.assumed.issuperset(access.guards):
            return False
        sides = self.graph.reads(node, access)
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
        sides = self.graph.reads(node, access)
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
        point = _Point(self, node, access)
        self.code.fault = point.fail
        return node.op.compute(point, *(self.known[needed] for needed in point.reads))

    def fail(self, node: Node, failed: Value, message: str) -> None:
        """Make the call raise `message` if any lane has `failed`. The kernel goes on."""
        fault = self._nodes.index(node), message
        if fault not in self.faults:
            self.faults.append(fault)
        with self.code.when(failed.any()):
            self.fault_word.store(self.faults.index(fault) + 1)


class _Point:
    """What an op's `compute` is given."""

    def __init__(self, emitter: Emitter, node: Node, access: Access) -> None:
        self.emitter, self.node, self.access, self.dtype = emitter, node, access, node.type.dtype
        self.reads = emitter.graph.reads(node, access)
        self.inputs = [emitter.graph.type_of(value) for value in node.inputs]

    def integer(self, size: Size) -> Value:
        return self.emitter.integer(size, each_lane=True)

    def scalar(self) -> Value:
        emitter, (value,) = self.emitter, self.node.inputs
        if (known := emitter.graph.constant(value)) is not None:
            return emitter.code.constant(known, self.dtype)
        return (emitter.inputs.get(value) or emitter.integer(emitter.graph.size_of(value))).cast(self.dtype)

    def fail(self, failed: Value, message: str) -> None:
        active = self.emitter.active(self.access, varying=True)
        self.emitter.fail(self.node, failed & active if active else failed, message)


def coordinates(emitter: Emitter, position: Value, extents: Sequence[Size]) -> list[Value]:
    found, dtype = [], emitter.index_dtype(sizes.product(extents), *extents)
    position = position.cast(dtype)
    for extent in reversed(extents[1:]):
        found.append(position % emitter.integer(extent).cast(dtype))
        position = position // emitter.integer(extent).cast(dtype)
    return [each.cast(DType.int64) for each in (position, *reversed(found))][: len(extents)]
