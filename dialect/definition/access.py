"""An element of a tensor, at an index made of symbolic sizes and loop counters.

Ops say what they read in these terms. Fusion and code generation both follow that, so what the one allows the
other can emit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Call, Counter, Size
from devir.dialect.types import Shape, TensorType

if TYPE_CHECKING:
    from devir.dialect.graph import Graph

Index = tuple[Size, ...]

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
    def may_overflow(self) -> bool:
        return any(_division_depth(at) > MAX_DIVISION_DEPTH for at in self.index)

    def moved(self, value: ir.Value, index: Index, *guards: Size) -> Access:
        added = [-1 if sizes.at_most(guard, -1) else guard for guard in guards if not sizes.at_most(0, guard)]
        return Access(value, index, self.guards + tuple(added))

    def offset(self, graph: Graph) -> Size:
        return flatten(self.index, graph.type_of(self.value).shape)

    def counters(self) -> frozenset[Counter]:
        return counters_in((*self.index, *self.guards))


class Input(NamedTuple):
    """A tensor that an op reads for the element `reader` of its result."""

    value: ir.Value
    type: TensorType
    reader: Access

    def at(self, index: Index, *guards: Size) -> Access:
        return self.reader.moved(self.value, index, *guards)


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


def flatten(index: Sequence[Size], shape: Shape) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Size, shape: Shape) -> Index:
    index: list[Size] = []
    before: Size = 0
    for dim, size in enumerate(shape):
        through = sizes.floordiv(position, sizes.product(shape[dim + 1 :])) if size != 1 else before
        index.append(through - before * size)
        before = through
    return tuple(index)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an input of `shape` is read for element `index` of a result that it is broadcast to."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else coordinate for coordinate, size in zip(trailing, shape, strict=True))


def stride_of(offset: Size, counter: Counter) -> Size | None:
    """How far `offset` moves with each step of `counter`, or None if that varies."""
    looked_up = (leaf.expr for leaf in sizes.leaves(offset) if isinstance(leaf, Lookup))
    return None if counter in counters_in(looked_up) else sizes.coefficient(offset, counter)


def known_stride(offset: Size, counter: Counter) -> Size:
    """For an input that fusion left in place because its stride is constant."""
    stride = stride_of(offset, counter)
    assert stride is not None, offset
    return stride
