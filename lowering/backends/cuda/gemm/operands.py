"""Brings the tiles of a product's inputs into shared memory, and from there into fragments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from devir.dialect.definition.access import Access, counters_in
from devir.dialect.definition.codec import integer_attribute
from devir.dialect.mlir import arith
from devir.dialect.ops.views import Pad
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.cuda.alignment import Vectors, choose_vectors, consecutive_along, footprint
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import VECTOR_BYTES, joined, lane_of
from devir.lowering.backends.cuda.gemm.product import Product, loads_of
from devir.lowering.backends.cuda.warp import instructions
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value, emit, register_type
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType

# Of one asynchronous copy. Narrower ones would need more addresses than there are registers.
COPY_BYTES = (16, 8)
# So many vectors lie side by side in the banks of shared memory.
_BANK_VECTORS = 8
# Positions along a dimension of up to this length are added up in 32 bits.
_MAX_SHORT = 2**30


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
        self.graph = graph = fusion.graph
        self.access, self.row, self.k = access, row, k
        self.dtype, self.loads = graph.type_of(access.value).dtype, loads_of(fusion, access)
        *views, self.stored = graph.view_chain(access, padded=True)
        nodes = filter(None, (graph.node(view.value) for view in views))
        padded = [node.type.shape[node.op.dim] for node in nodes if isinstance(node.op, Pad)]
        is_short = all(sizes.at_most(length, _MAX_SHORT) for length in padded)
        # Of the positions along padded dimensions.
        self.position_dtype = DType.int32 if is_short else DType.int64
        self.bounds = _bounds(self.stored.guards, self.position_dtype)
        # None if its elements have to pass through registers.
        self.copy_bytes = next(filter(self._can_copy, COPY_BYTES), None)

    def _can_copy(self, nbytes: int) -> bool:
        width, stored = nbytes // self.dtype.itemsize, self.stored
        if self.loads != [stored] or self.k.extent % width != 0:
            return False
        moving = [self.split(size)[1] for size in (stored.offset(self.graph), *stored.guards)]
        is_aligned = footprint(self.graph, stored, self.k, width).multiples == frozenset()
        return is_aligned and self.row not in counters_in(moving)

    def split(self, size: Size) -> tuple[Size, Size]:
        """The terms that stay the same along k, and the others."""
        terms = (factor * sizes.product(x.expr for x in atoms) for atoms, factor in sizes.terms(size).items())
        moving = sizes.total(term for term in terms if self.k in sizes.leaves(term))
        return size - moving, moving


def operands_of(fusion: Fusion, product: Product) -> tuple[Operand, Operand]:
    return (
        Operand(fusion, product.left, product.row, product.k),
        Operand(fusion, product.right, product.column, product.k),
    )


class Loader:
    """A thread's share in filling a tile. `source` gives the row of the input for a row of the tile."""

    def __init__(
        self, operand: Operand, emitter: GpuEmitter, tile: SharedTile, source: Callable[[Value], Value]
    ) -> None:
        self.operand, self.emitter, self.tile, self.source = operand, emitter, tile, source
        self.thread, self.threads = emitter.code.thread().cast(DType.int32), emitter.code.threads

    def fetch(self, shared: Pointer, first: Value) -> None:
        """Computes the elements from k = `first` on, whatever their strides, and stores them as vectors."""
        operand, emitter, tile = self.operand, self.emitter, self.tile
        along, count = Loop(operand.k, operand.k.extent), VECTOR_BYTES // operand.dtype.itemsize
        along_k, along_rows = (
            consecutive_along(operand.graph, operand.loads, Loop(counter, counter.extent))
            for counter in (operand.k, operand.row)
        )
        # Where no load is a vector, none can be misaligned.
        whole = Vectors(count, along.extent // count * count)
        vectors = (
            choose_vectors(operand.graph, operand.loads, along, cost=1, most=count) if along_k else whole
        )
        width = vectors.width if vectors.covered == along.extent else 1
        per_row, depth = tile.depth // VECTOR_BYTES, emitter.integer(along.extent)
        with emitter.code.loop(self.thread.cast(DType.int64), tile.rows * per_row, self.threads) as number:
            item = number.cast(DType.int32)
            if along_k >= along_rows:
                row, vector = item // per_row, item % per_row
            else:
                row, vector = item % tile.rows, item // tile.rows
            in_row, elements = emitter.inner({operand.row: self.source(row)}), []
            for lane in range(0, count, width):
                k = first + (vector * count + lane).cast(DType.int64)
                clamped = k.least(depth - width)
                at = (
                    in_row.along(operand.k, clamped, width)
                    if width > 1
                    else in_row.inner({operand.k: clamped})
                )
                found = (k < depth).where(at.element(operand.access), 0)
                elements += [lane_of(found, each) for each in range(width)]
            target = shared + tile.offset(row, vector * VECTOR_BYTES)
            target.to(operand.dtype).store(joined(elements), alignment=VECTOR_BYTES)


class CopyingLoader(Loader):
    """Copies asynchronously. It keeps to one k in a few rows, so a step adds the same to all addresses."""

    @staticmethod
    def fits(operand: Operand, tile: SharedTile, threads: int, registers: int) -> bool:
        """Whether so many registers hold its addresses and positions."""
        per_row = 2 + len(operand.bounds) * operand.position_dtype.itemsize // 4
        nbytes = operand.copy_bytes
        return nbytes is not None and tile.rows * tile.depth // (nbytes * threads) * per_row <= registers

    def __init__(
        self, operand: Operand, emitter: GpuEmitter, tile: SharedTile, source: Callable[[Value], Value]
    ) -> None:
        super().__init__(operand, emitter, tile, source)
        assert operand.copy_bytes
        self.nbytes, pieces = operand.copy_bytes, tile.depth // operand.copy_bytes
        self.byte = self.thread % pieces * self.nbytes
        offset, self.step = operand.split(operand.stored.offset(operand.graph))
        self.rows = []
        for first in range(0, tile.rows, self.threads // pieces):
            row = self.thread // pieces + first
            at = emitter.inner({operand.row: source(row)})
            start = emitter.inputs[operand.stored.value] + at.integer(offset)
            positions = [self._position(at, operand.split(guard)[0]) for guard, _ in operand.bounds]
            self.rows.append((tile.offset(row, self.byte), start, positions))

    def _position(self, emitter: GpuEmitter, size: Size) -> Value:
        return emitter.integer(size).cast(self.operand.position_dtype)

    def fetch(self, shared: Pointer, first: Value) -> None:
        operand, itemsize = self.operand, self.operand.dtype.itemsize
        k = first + (self.byte // itemsize).cast(DType.int64)
        at, has_tail = (
            self.emitter.inner({operand.k: k}),
            operand.k.extent % (self.tile.depth // itemsize) != 0,
        )
        within = [k < at.integer(operand.k.extent)] if has_tail else []
        for target, start, positions in self.rows:
            conditions = within + [
                _is_within(position + self._position(at, operand.split(guard)[1]), self._position(at, limit))
                for position, (guard, limit) in zip(positions, operand.bounds, strict=True)
            ]
            valid = functools.reduce(operator.and_, conditions) if conditions else None
            instructions.copy_async(shared + target, start + at.integer(self.step), self.nbytes, valid)


def _bounds(guards: tuple[Size, ...], dtype: DType) -> list[tuple[Size, Size]]:
    """Each guard with a number that it must stay below. The two guards of a pad become one."""
    bounds, left = [], list(guards)
    while left:
        guard, limit = left.pop(0), int(np.iinfo(dtype.numpy).max)
        is_pair = left and not counters_in([guard + left[0]]) and sizes.at_most(-1, guard + left[0])
        bounds.append((guard, guard + left.pop(0) + 1 if is_pair else limit))
    return bounds


def _is_within(position: Value, limit: Value) -> Value:
    """`0 <= position < limit`, in one comparison."""
    predicate = integer_attribute(int(arith.CmpIPredicate.ult))
    holds = emit("arith.cmpi", register_type(DType.bool), position.value, limit.value, predicate=predicate)
    return Value(position.code, holds, DType.bool)
