"""Brings the tiles of a product's inputs into shared memory, and from there into fragments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from devir.dialect.definition.access import Access, counters_in
from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import arith
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.cuda.alignment import choose_vectors, consecutive_along, footprint
from devir.lowering.backends.cuda.function import VECTOR_BYTES, joined, lane_of
from devir.lowering.backends.cuda.gemm.product import loads_of
from devir.lowering.backends.cuda.warp import instructions
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value, emit, register_type
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType

# Of one asynchronous copy. Narrower ones would need more addresses than there are registers.
COPY_BYTES = (16, 8)
# So many vectors lie side by side in the banks of shared memory.
_BANK_VECTORS = 8

# Fills a tile in shared memory with the elements from some k on.
Fetch = Callable[[Pointer, Value], None]


@dataclass(frozen=True)
class SharedTile:
    """`rows` of `depth` bytes each. A row's vectors are shuffled, so that a column meets every bank."""

    rows: int
    depth: int

    def offset(self, row: Value, byte: Value) -> Value:
        vectors = self.depth // VECTOR_BYTES
        shuffle = row // max(_BANK_VECTORS // vectors, 1) % min(vectors, _BANK_VECTORS)
        return row * self.depth + (byte ^ (shuffle * VECTOR_BYTES))


class Operand:
    """An input as a matrix along `row` and `k`. The columns of the right input are its rows here."""

    def __init__(self, fusion: Fusion, access: Access, row: Counter, k: Counter) -> None:
        self.graph, self.access, self.row, self.k = fusion.graph, access, row, k
        self.dtype = fusion.graph.type_of(access.value).dtype
        self.loads = loads_of(fusion, access)
        *_, self.stored = fusion.graph.view_chain(access, padded=True)
        # None if its elements have to pass through registers.
        self.copy_bytes = next(filter(self._can_copy, COPY_BYTES), None)

    def _can_copy(self, nbytes: int) -> bool:
        width, stored = nbytes // self.dtype.itemsize, self.stored
        if self.loads != [stored] or self.k.extent % width != 0:
            return False
        moving = [self._split(size)[1] for size in (stored.offset(self.graph), *stored.guards)]
        is_aligned = footprint(self.graph, stored, self.k, width).multiples == frozenset()
        return is_aligned and self.row not in counters_in(moving)

    def _split(self, size: Size) -> tuple[Size, Size]:
        """The terms that stay the same along k, and the others."""
        terms = (factor * sizes.product(x.expr for x in atoms) for atoms, factor in sizes.terms(size).items())
        moving = sizes.total(term for term in terms if self.k in sizes.leaves(term))
        return size - moving, moving

    def fetcher(
        self,
        emitter: Emitter,
        tile: SharedTile,
        thread: Value,
        threads: int,
        source: Callable[[Value], Value],
    ) -> Fetch:
        """`source` gives the row of the input that a row of the tile holds."""
        if self.copy_bytes is None:
            return functools.partial(self._gather, emitter, tile, thread, threads, source)
        return self._copier(emitter, tile, thread, threads, source, self.copy_bytes)

    def _copier(
        self,
        emitter: Emitter,
        tile: SharedTile,
        thread: Value,
        threads: int,
        source: Callable[[Value], Value],
        nbytes: int,
    ) -> Fetch:
        """A thread keeps to one k in each of a few rows, so a step adds the same to all their addresses."""
        pieces, itemsize = tile.depth // nbytes, self.dtype.itemsize
        byte, (offset, step) = thread % pieces * nbytes, self._split(self.stored.offset(self.graph))
        bounds = [(*self._split(guard), most, dtype) for guard, most, dtype in _bounds(self.stored.guards)]
        rows = []
        for first in range(0, tile.rows, threads // pieces):
            row = thread // pieces + first
            at = emitter.inner({self.row: source(row)})
            start = emitter.inputs[self.stored.value] + at.integer(offset)
            rows.append(
                (tile.offset(row, byte), start, [at.integer(x).cast(dtype) for x, *_, dtype in bounds])
            )

        def fetch(shared: Pointer, first: Value) -> None:
            k = first + (byte // itemsize).cast(DType.int64)
            at, depth = emitter.inner({self.k: k}), self.k.extent
            has_tail = depth % (tile.depth // itemsize) != 0
            within = [at.integer(self.k.expr) < at.integer(depth)] if has_tail else []
            for target, start, places in rows:
                conditions = within + [
                    _is_within(place + at.integer(moving).cast(dtype), at.integer(most).cast(dtype))
                    for place, (_, moving, most, dtype) in zip(places, bounds, strict=True)
                ]
                valid = functools.reduce(operator.and_, conditions) if conditions else None
                instructions.copy_async(shared + target, start + at.integer(step), nbytes, valid)

        return fetch

    def _gather(
        self,
        emitter: Emitter,
        tile: SharedTile,
        thread: Value,
        threads: int,
        source: Callable[[Value], Value],
        shared: Pointer,
        first: Value,
    ) -> None:
        """Computes the elements, whatever their strides, and stores them a vector at a time."""
        code, graph, along = emitter.code, self.graph, Loop(self.k, self.k.extent)
        count, per_row = VECTOR_BYTES // self.dtype.itemsize, tile.depth // VECTOR_BYTES
        vectors = choose_vectors(graph, self.loads, along, cost=1, most=count)
        width, depth = vectors.width if vectors.covered == along.extent else 1, emitter.integer(along.extent)
        with code.loop(thread.cast(DType.int64), tile.rows * per_row, threads) as number:
            item = number.cast(DType.int32)
            if consecutive_along(graph, self.loads, along):
                row, vector = item // per_row, item % per_row
            else:
                row, vector = item % tile.rows, item // tile.rows
            in_row, elements = emitter.inner({self.row: source(row)}), []
            for lane in range(0, count, width):
                k = first + (vector * count + lane).cast(DType.int64)
                clamped = k.least(depth - width)
                at = in_row.along(self.k, clamped, width) if width > 1 else in_row.inner({self.k: clamped})
                found = (k < depth).where(at.element(self.access), 0)
                elements += [lane_of(found, each) for each in range(width)]
            target = shared + tile.offset(row, vector * VECTOR_BYTES)
            target.to(self.dtype).store(joined(elements), alignment=VECTOR_BYTES)


def _bounds(guards: tuple[Size, ...]) -> list[tuple[Size, Size, DType]]:
    """Each guard with the most that it may be, and a dtype that holds it. A pad's two guards become one."""
    bounds, left = [], list(guards)
    while left:
        guard = left.pop(0)
        dtype = DType.int32 if max(map(abs, sizes.interval(guard))) < 2**31 else DType.int64
        most: Size = 2 ** (8 * dtype.itemsize - 1) - 1
        if left and not counters_in([guard + left[0]]) and sizes.at_most(0, guard + left[0]):
            most = sizes.minimum(guard + left.pop(0), most) if dtype is DType.int32 else guard + left.pop(0)
        bounds.append((guard, most, dtype))
    return bounds


def _is_within(position: Value, most: Value) -> Value:
    """`0 <= position <= most`, in one comparison."""
    predicate = integer_attribute(int(arith.CmpIPredicate.ule))
    holds = emit("arith.cmpi", register_type(DType.bool), position.value, most.value, predicate=predicate)
    return Value(position.code, holds, DType.bool)
