"""Finds the accesses that a thread can make several elements at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from devir.dialect.definition.access import Access, Lookup, stride_of
from devir.dialect.graph import Graph
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Monomial, Size, Symbol
from devir.dialect.types import context_cache
from devir.lowering.backends.cuda.function import VECTOR_BYTES
from devir.lowering.backends.kernel import Schedule
from devir.lowering.fusion.loop_nest import Loop

# The most instructions, roughly, for one thread's vector. More would only cost registers and compile time.
MAX_VECTOR_COST = 1200


@dataclass(frozen=True)
class Footprint:
    """Where the elements of an access lie, for a vector that starts at a multiple of its width.

    They are `step` apart. They are one aligned vector if each of `multiples` is a multiple of the width, and
    never if that is None. Without a `step`, `sources` may give for each lane the first that has its address.
    """

    step: Size | None
    multiples: frozenset[Size] | None = None
    sources: tuple[int, ...] = ()


def footprint(graph: Graph, access: Access, lane: Counter, width: int) -> Footprint:
    return _footprint(access.offset(graph), access.guards, lane, width)


@context_cache
def _footprint(offset: Size, guards: tuple[Size, ...], lane: Counter, width: int) -> Footprint:
    """The schedule and the code ask for the same ones many times."""
    if any(lane in leaf.source.counters() for leaf in sizes.leaves(offset) if isinstance(leaf, Lookup)):
        return Footprint(None)
    vector, within = Counter("vector", sizes.ceildiv(lane.extent, width)), Counter("within", width)

    def split(size: Size, position: Size = within.expr) -> Size:
        # A division of the counter by a multiple of the width then no longer depends on `position`.
        return sizes.substitute(size, lambda x: vector.expr * width + position if x == lane else x.expr)

    step = sizes.coefficient(split(offset), within)
    if step is None:
        offsets = [split(offset, position) for position in range(width)]
        return Footprint(None, sources=tuple(map(offsets.index, offsets)))
    if step != 1 or any(stride_of(split(guard) // width, within) != 0 for guard in guards):
        return Footprint(step)
    factors: dict[Monomial, Size] = defaultdict(int)
    for monomial, factor in sizes.terms(split(offset) - within.expr).items():
        fixed = [x for x in monomial if all(isinstance(leaf, Symbol) for leaf in sizes.leaves(x.expr))]
        if factor % width:
            varying = tuple(atom for atom in monomial if atom not in fixed)
            factors[varying] += factor * sizes.product(atom.expr for atom in fixed)
    # A size such as n + 1 is seldom a multiple, and would keep all other accesses narrow.
    hopeless = any(() in sizes.terms(factor) for factor in factors.values())
    return Footprint(step, None if hopeless else frozenset(factors.values()))


@dataclass(frozen=True)
class Vectors:
    """The first `covered` steps of a loop go `width` at a time, and the rest one by one.

    `covered` is 0 for those values of the symbolic sizes that would misalign a vector.
    """

    width: int = 1
    covered: Size = 0


def choose_vectors(
    graph: Graph, accesses: Sequence[Access], loop: Loop, cost: int, most: int = 16
) -> Vectors:
    """The widest that suit most of the consecutive ones among `accesses`, which must be all that it makes."""
    for width in (16, 8, 4, 2):
        if width > most or width * cost > MAX_VECTOR_COST or sizes.at_most(loop.extent, width - 1):
            continue
        found = [(access, footprint(graph, access, loop.counter, width)) for access in accesses]
        consecutive = [graph.type_of(access.value).dtype for access, where in found if where.step == 1]
        aligned = [where.multiples for _, where in found if where.multiples is not None]
        fits = all(dtype.itemsize * width <= VECTOR_BYTES for dtype in consecutive)
        if fits and aligned and 2 * len(aligned) >= len(consecutive):
            misfit = sizes.total(size % width for size in frozenset().union(*aligned))
            is_aligned = 1 if misfit == 0 else 1 - sizes.Call("min", misfit, 1).expr
            return Vectors(width, loop.extent // width * width * is_aligned)
    return Vectors()


def schedule_vectors(
    schedule: Schedule,
    name: str,
    graph: Graph,
    accesses: Sequence[Access],
    loop: Loop,
    cost: int,
    most: int = 16,
) -> Vectors:
    """`choose_vectors`, or the narrower ones that `schedule` asks for."""
    best = choose_vectors(graph, accesses, loop, cost, most)
    width = schedule.choose(name, best.width, [width for width in (1, 2, 4, 8) if width < best.width])
    return best if width == best.width else choose_vectors(graph, accesses, loop, cost, width)


def consecutive_along(graph: Graph, accesses: Sequence[Access], loop: Loop) -> int:
    """How many of `accesses` move by one element with each step of `loop`."""
    return sum(footprint(graph, access, loop.counter, 2).step in (1, -1) for access in accesses)
