"""Loads on the CPU, where shuffling a few whole vectors is several times faster than a gather."""

from __future__ import annotations

import functools
import itertools
import operator

from devir.dialect.definition.access import Access, counters_in, stride_of
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value

# The most vectors that the lanes of one load may be spread over.
MAX_PIECES = 4
_VECTOR = sizes.Symbol("#vector").expr


class CpuEmitter(Emitter):
    def load(self, base: Pointer, access: Access) -> Value:
        offset = access.offset(self.graph)
        places = self._places(offset)
        if places is None:
            return super().load(base, access)
        active, span = self.active(access, varying=True), max(places) - min(places) + 1
        if not 1 < span <= MAX_PIECES * self.width or places.count(0) > MAX_PIECES:
            return super().load(base, access)
        length = 1 << min(span, self.width).bit_length() - 1
        first, result = base + self.integer(offset), None
        for start in range(min(places), max(places) + 1, length):
            start = min(start, max(places) + 1 - length)  # The last piece must not read past the last lane.
            piece = (first + start).load(
                length, active and _read(active, places, range(start, start + length))
            )
            inside = [0 <= place - start < length for place in places]
            piece = piece.shuffle(piece, [(place - start) % length for place in places])
            result = (result or piece).shuffle(
                piece, [lane + self.width * on for lane, on in enumerate(inside)]
            )
        assert result is not None
        return active.where(result, result.like(0)) if active else result

    def _places(self, offset: Size) -> list[int] | None:
        """How far each lane is from the first, if every step has the same pattern and it is not a row."""
        lane = self.lane
        if lane is None or lane not in counters_in([offset]):
            return None
        step = stride_of(offset, lane)
        if step is not None:
            return [step * at for at in range(self.width)] if isinstance(step, int) and step != 1 else None
        if not self.is_aligned or any(
            lane in counters_in([leaf.expr]) for leaf in sizes.leaves(offset) - {lane}
        ):
            return None

        def of(at: int) -> Size:
            return sizes.substitute(
                offset, lambda atom: _VECTOR * self.width + at if atom == lane else atom.expr
            )

        first, places = of(0), []
        for at in range(self.width):
            if not isinstance(place := of(at) - first, int):
                return None
            places.append(place)
        return places


def prefetch_epilogue(emitter: Emitter, root: Access, row: Counter, ahead: int) -> None:
    """What this vector's epilogue reads and writes, `ahead` rows later. The CPU misses such short runs."""
    fusion, buffers = emitter.fusion, emitter.inputs | emitter.outputs
    assert fusion.anchor is not None and emitter.lane is not None
    anchor = fusion.anchor.result
    reads = (
        each for each in fusion.walk(root, lambda at: at.value == anchor) if each.value in fusion.buffers
    )
    for access in (*reads, *fusion.stores(root)):
        offset = access.offset(emitter.graph)
        if not access.looks_up and row in counters_in([offset]) and stride_of(offset, emitter.lane) == 1:
            later = sizes.substitute(offset, lambda atom: atom.expr + ahead if atom == row else atom.expr)
            (buffers[access.value] + emitter.integer(later)).prefetch()


def _read(active: Value, places: list[int], elements: range) -> Value:
    """Which of `elements` an active lane reads."""
    active, never = active.spread(len(places)), active.like(False).spread(len(places))
    readers = ([lane for lane, place in enumerate(places) if place == element] for element in elements)
    layers = itertools.zip_longest(*readers, fillvalue=len(places))
    nothing = active.like(False).spread(len(elements))
    return functools.reduce(operator.or_, (active.shuffle(never, layer) for layer in layers), nothing)
