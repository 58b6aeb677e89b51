"""How a kernel's loops are cut into the work items that threads share, and into vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.codegen.emitter import Emitter, coordinates
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.loop_nest import Loop

# Handing work to another thread costs about as much as this many vector instructions.
THREAD_COST = 6000


@dataclass(frozen=True)
class WorkItems:
    count: Size
    # Of one item, in vector instructions.
    cost: Size

    @property
    def grain(self) -> Size:
        return sizes.floordiv(THREAD_COST, sizes.maximum(self.cost, 1)) + 1


@contextlib.contextmanager
def runs(
    emitter: Emitter, begin: Value, end: Value, extents: Sequence[Size]
) -> Iterator[tuple[list[Value], Value, Value]]:
    """Loops over the items from `begin` to `end` of a grid, a stretch of its last dimension at a time.

    Gives the other coordinates, and where the stretch starts and stops.
    """
    code = emitter.code
    if len(extents) == 1:
        yield [], begin, end
        return
    length = emitter.integer(extents[-1])
    with code.loop(begin // length, (end - 1) // length + 1) as row:
        offset = row * length
        yield (
            coordinates(emitter, row, extents[:-1]),
            (begin - offset).greatest(0),
            (end - offset).least(length),
        )


def vector_loop(
    emitter: Emitter,
    lane: Counter,
    start: Value,
    stop: Value,
    width: int,
    extent: Size | None,
    body: Callable[[Emitter], None],
) -> None:
    """Runs `lane` from `start`, a multiple of `width`, to `stop`, which is one too or is `extent`, if given.

    Only the last step is masked, since a mask in every step is several times slower before AVX-512.
    """
    code = emitter.code
    has_tail = extent is None or extent % width != 0
    whole = stop & -width if has_tail else stop
    if extent is None or not sizes.at_most(extent, width - 1):
        with code.loop(start, whole, width) as first:
            body(emitter.along(lane, first, width, is_aligned=True))
    if has_tail:
        with code.when(whole < stop):
            body(emitter.along(lane, whole, width, code.first_lanes(stop - whole, width), is_aligned=True))


class Grid:
    """Work items that are the points of `loops`, times the vectors of `across` if there is one."""

    def __init__(self, loops: Sequence[Loop], across: Loop | None, width: int) -> None:
        self.counters, self.across, self.width = [loop.counter for loop in loops], across, width
        vectors = [sizes.ceildiv(across.extent, width)] if across else []
        self.extents = [*(loop.extent for loop in loops), *vectors] or [1]
        self.items = sizes.product(self.extents)

    def emit(self, emitter: Emitter, begin: Value, end: Value, body: Callable[[Emitter], None]) -> None:
        with runs(emitter, begin, end, self.extents) as (position, start, stop):
            row = emitter.inner(dict(zip(self.counters, position, strict=False)))
            if self.across:
                extent = self.across.extent
                stop = (stop * self.width).least(row.integer(extent))
                vector_loop(row, self.across.counter, start * self.width, stop, self.width, extent, body)
            else:
                with emitter.code.loop(start, stop) as last:
                    body(row.inner(dict.fromkeys(self.counters[-1:], last)))
