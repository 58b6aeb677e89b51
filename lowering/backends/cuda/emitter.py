"""Loads and stores on a GPU, whose vectors must be aligned and have no masks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from devir.dialect.definition.access import Access
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.alignment import footprint
from devir.lowering.backends.cuda.function import GpuFunctionBuilder, alignment_of, joined, lane_of
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# Half of int32's range, since the last tile or vector of a loop may take its counter past the end.
_NARROW_LIMIT = 2**30


class GpuEmitter(Emitter):
    """Its vectors must be those that `choose_vectors` gave for the accesses that it makes."""

    code: GpuFunctionBuilder

    def index_dtype(self, *operands: Size) -> DType:
        """A GPU takes several instructions for each operation on 64 bits."""
        bounds = (abs(bound) for size in operands for bound in sizes.interval(size))
        return DType.int32 if max(bounds) < _NARROW_LIMIT else DType.int64

    def load(self, base: Pointer, access: Access) -> Value:
        pieces = [
            pointer.load(width, active, alignment_of(base.dtype, width))
            for pointer, width, active in self._pieces(base, access)
        ]
        return pieces[0] if len(pieces) == 1 else joined(pieces)

    def store(self, access: Access, value: Value) -> None:
        for lane, (pointer, width, active) in enumerate(self._pieces(self.outputs[access.value], access)):
            piece = value.spread(width) if width > 1 else lane_of(value, lane)
            pointer.store(piece, active, alignment_of(pointer.dtype, width))

    def _pieces(self, base: Pointer, access: Access) -> Iterator[tuple[Pointer, int, Value | None]]:
        """The address, the width and the condition of each instruction."""
        offset = access.offset(self.graph)
        where = None if self.lane is None else footprint(self.graph, access, self.lane, self.width)
        if where is None or where.step == 0:
            yield base + self.integer(offset), 1, self.active(access, varying=False)
        elif where.multiples is not None:
            conditions = [self.integer(guard) >= 0 for guard in access.guards]
            active = functools.reduce(operator.and_, conditions) if conditions else None
            yield base + self.integer(offset), self.width, active
        else:
            active = self.active(access, varying=True)
            for lane in range(self.width):
                if isinstance(where.step, int):
                    position = self.integer(offset) + lane * where.step
                else:
                    # Lanes that share a word, as quantized weights do, then share its load.
                    source = where.sources[lane] if where.sources else lane
                    position = lane_of(self.integer(offset, each_lane=True), source)
                yield base + position, 1, active and lane_of(active, lane)
