"""How a kernel's loops are cut into the work items that threads share, and into vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from devir.dialect import sizes
from devir.dialect.sizes import Counter, Size
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.nest import Loop
from devir.lowering.kernel.scope import Scope, coordinates

# Handing work to another thread costs about as much as this many vector instructions.
THREAD_COST = 6000


@dataclass(frozen=True)
class Work:
    items: Size
    # Of one item, in vector instructions.
    cost: Size

    @property
    def grain(self) -> Size:
        return sizes.floordiv(THREAD_COST, sizes.maximum(self.cost, 1)) + 1


@contextlib.contextmanager
def runs(
    scope: Scope, begin: Lanes, end: Lanes, extents: Sequence[Size]
) -> Iterator[tuple[list[Lanes], Lanes, Lanes]]:
    """Loops over the items from `begin` to `end` of a grid, a stretch of its last dimension at a time.

    Gives the other coordinates, and where the stretch starts and stops.
    """
    code = scope.code
    if len(extents) == 1:
        yield [], begin, end
        return
    length = scope.integer(extents[-1])
    with code.loop(begin // length, (end - 1) // length + 1) as line:
        offset = line * length
        yield (
            coordinates(scope, line, extents[:-1]),
            (begin - offset).greatest(0),
            (end - offset).least(length),
        )


def vector_loop(
    scope: Scope,
    lane: Counter,
    start: Lanes,
    stop: Lanes,
    width: int,
    extent: Size | None,
    body: Callable[[Scope], None],
) -> None:
    """Runs `lane` from `start`, a multiple of `width`, to `stop`, which is one too or is `extent`, if given.

    Only the last step is masked, since a mask in every step is several times slower before AVX-512.
    """
    code = scope.code
    has_tail = extent is None or extent % width != 0
    whole = stop & -width if has_tail else stop
    if extent is None or not sizes.at_most(extent, width - 1):
        with code.loop(start, whole, width) as first:
            body(scope.along(lane, first, width, is_aligned=True))
    if has_tail:
        with code.when(whole < stop):
            body(scope.along(lane, whole, width, code.first_lanes(stop - whole, width), is_aligned=True))


class Grid:
    """Work items that are the points of `loops`, times the vectors of `across` if there is one."""

    def __init__(self, loops: Sequence[Loop], across: Loop | None, width: int) -> None:
        self.counters, self.across, self.width = [loop.counter for loop in loops], across, width
        vectors = [sizes.ceildiv(across.extent, width)] if across else []
        self.extents = [*(loop.extent for loop in loops), *vectors] or [1]
        self.items = sizes.product(self.extents)

    def emit(self, scope: Scope, begin: Lanes, end: Lanes, body: Callable[[Scope], None]) -> None:
        with runs(scope, begin, end, self.extents) as (position, start, stop):
            line = scope.inner(dict(zip(self.counters, position, strict=False)))
            if self.across:
                extent = self.across.extent
                stop = (stop * self.width).least(line.integer(extent))
                vector_loop(line, self.across.counter, start * self.width, stop, self.width, extent, body)
            else:
                with scope.code.loop(start, stop) as last:
                    body(line.inner(dict.fromkeys(self.counters[-1:], last)))
