"""Which elements of its inputs an op reads for one element of its result.

Fusion and code generation both follow these, so what the one allows the other can emit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from devir.dialect.definition.op import replaced
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.indexing import CheckedIndex, Gather
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Concat, Index, Pad, Stored, View, broadcast_index, flatten
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Call, Counter, Size
from devir.dialect.types import Shape

# Each reshape of a permuted tensor nests an index's divisions deeper, and multiplies its length and its
# factors. Beyond this depth the dividends could overflow.
MAX_DIVISION_DEPTH = 2


@dataclass(frozen=True)
class Access:
    """An element of `value`. It exists only where every one of `guards` is at least 0."""

    value: ir.Value
    index: Index
    guards: tuple[Size, ...] = ()

    @property
    def is_void(self) -> bool:
        return -1 in self.guards

    @property
    def looks_up(self) -> bool:
        return any(isinstance(leaf, Lookup) for at in self.index for leaf in sizes.leaves(at))

    @property
    def is_tangled(self) -> bool:
        return any(_division_depth(at) > MAX_DIVISION_DEPTH for at in self.index)

    def moved(self, value: ir.Value, index: Index, *guards: Size) -> Access:
        added = [-1 if sizes.at_most(guard, -1) else guard for guard in guards if not sizes.at_most(0, guard)]
        return Access(value, index, self.guards + tuple(added))

    def offset(self, graph: Graph) -> Size:
        return flatten(self.index, graph.type_of(self.value).shape)

    def counters(self) -> frozenset[Counter]:
        return counters_in((*self.index, *self.guards))


@dataclass(frozen=True)
class Lookup(Atom):
    """An index that is read from a tensor, once it is known to be below `extent`."""

    source: Access
    extent: Size

    def __str__(self) -> str:
        return f"lookup{self.source.index}"

    @property
    def interval(self) -> sizes.Interval:
        return 0, max(sizes.interval(self.extent)[1] - 1, 0)


def counters_in(expressions: Iterable[Size]) -> frozenset[Counter]:
    found: set[Counter] = set()
    for leaf in itertools.chain.from_iterable(map(sizes.leaves, expressions)):
        if isinstance(leaf, Lookup):
            found |= leaf.source.counters()
        elif isinstance(leaf, Counter):
            found.add(leaf)
    return frozenset(found)


def _division_depth(size: Size) -> int:
    """Divisions of sizes alone do not count."""
    calls = (atom for atom in sizes.atoms(size) if isinstance(atom, Call) and counters_in([atom.left]))
    return max((1 + _division_depth(call.left) for call in calls), default=0)


def counting(prefix: str, shape: Shape) -> Index:
    """An index that runs over all of `shape`."""
    numbers = itertools.count()
    return tuple(0 if size == 1 else Counter(f"{prefix}{next(numbers)}", size).expr for size in shape)


def loops_of(index: Index) -> list[Counter]:
    """The counters of an index made by `counting`, outermost first."""
    return [atom for at in index for atom in sizes.atoms(at) if isinstance(atom, Counter)]


def reduced_index(graph: Graph, node: Node) -> Index:
    """What a reduction runs over. Reductions over equal sizes share counters, and so share accesses."""
    assert isinstance(node.op, Reduction)
    shape = graph.type_of(node.inputs[0]).shape
    return counting("r", tuple(shape[dim] for dim in sorted(node.op.dims)))


def reads(graph: Graph, node: Node, access: Access) -> list[Access]:
    """One access for each tensor input, in the order in which they must be computed."""
    op, index = node.op, access.index
    inputs = [value for value in node.inputs if not graph.is_scalar(value)]
    types = [graph.type_of(value) for value in inputs]
    if isinstance(op, Pointwise | CheckedIndex) or not inputs:
        return [access.moved(v, broadcast_index(index, t.shape)) for v, t in zip(inputs, types, strict=True)]
    if isinstance(op, View):
        return [access.moved(inputs[0], op.source(index, types[0]))]
    if isinstance(op, Stored):
        return [access.moved(inputs[0], index)]
    if isinstance(op, Pad):
        at = index[op.dim] - op.before
        return [access.moved(inputs[0], replaced(index, op.dim, at), at, types[0].shape[op.dim] - 1 - at)]
    if isinstance(op, Concat):
        beyond = index[op.dim] - types[0].shape[op.dim]
        return [
            access.moved(inputs[0], index, -1 - beyond),
            access.moved(inputs[1], replaced(index, op.dim, beyond), beyond),
        ]
    if isinstance(op, Gather):
        end, extent = op.dim + types[1].rank, types[0].shape[op.dim]
        position = access.moved(inputs[1], index[op.dim : end])
        found = (*index[: op.dim], Lookup(position, extent).expr, *index[end:])
        return [position, access.moved(inputs[0], found, extent - 1)]
    assert isinstance(op, Reduction), op
    kept = (at for dim, at in enumerate(index) if not (op.keepdim and dim in op.dims))
    running = iter(reduced_index(graph, node))
    return [
        access.moved(inputs[0], tuple(next(running if d in op.dims else kept) for d in range(types[0].rank)))
    ]


def view_chain(graph: Graph, access: Access, padded: bool = False) -> Iterator[Access]:
    """`access`, and then where it leads through each view in turn, and with `padded` through each pad."""
    yield access
    while (node := graph.node(access.value)) and isinstance(node.op, View | Pad if padded else View):
        (access,) = reads(graph, node, access)
        yield access
