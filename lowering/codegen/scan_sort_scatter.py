"""Ops that work through one dimension in order. Each fiber along it is the work of one thread."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.definition.access import Access, broadcast_index, counting, loops_of, unflatten
from devir.dialect.definition.op import replaced
from devir.dialect.mlir import ir
from devir.dialect.ops.indexing import OUT_OF_RANGE, Scatter
from devir.dialect.ops.ordering import Argsort, Scan
from devir.dialect.ops.pointwise.arithmetic import combiner
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType


class Fibers:
    """`emit` wants `counters` bound. If `vectorizes`, the last of them may run along a vector."""

    vectorizes = True

    def __init__(self, fusion: Fusion) -> None:
        self.fusion, self.anchor = fusion, (anchor := fusion.root)
        self.dim: int = anchor.op.dim  # type: ignore[attr-defined]
        self.length = anchor.type.shape[self.dim]
        self.position = Counter("position", fusion.graph.type_of(anchor.inputs[0]).shape[self.dim])
        self.index = counting("i", replaced(anchor.type.shape, self.dim, 1))
        self.counters = loops_of(self.index)

    @property
    def cost(self) -> Size:
        """Of a fiber, in instructions."""
        return self.length * 4

    def along(self, value: ir.Value) -> Access:
        return Access(value, replaced(self.index, self.dim, self.position.expr))

    def read(self, emitter: Emitter, position: Value) -> Value:
        """From the first input."""
        return emitter.inner({self.position: position}).element(self.along(self.anchor.inputs[0]))

    def read_back(self, emitter: Emitter, position: Value) -> Value:
        return emitter.inner({self.position: position}).load(emitter.output, self.along(self.anchor.result))

    def write(self, emitter: Emitter, position: Value, value: Value) -> None:
        emitter.inner({self.position: position}).store(self.along(self.anchor.result), value)

    def emit(self, emitter: Emitter) -> None:
        raise NotImplementedError


class ScanFibers(Fibers):
    def read(self, emitter: Emitter, position: Value) -> Value:
        op, value = self.anchor.op, super().read(emitter, position)
        assert isinstance(op, Scan)
        return value.cast(value.dtype.compute) + 0 if op.starts_at_zero(value.dtype) else value

    def emit(self, emitter: Emitter) -> None:
        op, code, dtype = self.anchor.op, emitter.code, self.anchor.type.dtype
        assert isinstance(op, Scan)
        total = code.variable(code.constant(0, op.accumulator(dtype)).spread(emitter.width))
        with code.loop(0, emitter.integer(self.length)) as position:
            value = self.read(emitter, position).cast(op.accumulator(dtype))
            total.set(position.eq(0).where(value, combiner(op.combine).element(total.get(), value)))
            self.write(emitter, position, total.get().cast(dtype))


class ScatterFibers(Fibers):
    """Where the result is written over the first input, `Fusion.overwrites`, that needs no copying."""

    @property
    def updates(self) -> Sequence[Size]:
        return self.fusion.graph.type_of(self.anchor.inputs[1]).shape

    @property
    def cost(self) -> Size:
        return sizes.product(self.updates) * 6 + (0 if self.fusion.overwrites else self.length * 2)

    def emit(self, emitter: Emitter) -> None:
        op, code, dtype = self.anchor.op, emitter.code, self.anchor.type.dtype
        assert isinstance(op, Scatter)
        _, index, updates = self.anchor.inputs
        length = emitter.integer(self.length)
        if not self.fusion.overwrites:
            with code.loop(0, length) as position:
                self.write(emitter, position, self.read(emitter, position))
        update = Counter("update", sizes.product(self.updates))
        within = unflatten(update.expr, tuple(self.updates))
        source = broadcast_index(
            replaced(self.index, self.dim, *within), emitter.graph.type_of(updates).shape
        )
        with code.loop(0, emitter.integer(update.extent)) as number:
            at = emitter.inner({update: number})
            position = at.element(Access(index, within)).cast(DType.int64)
            valid = (position >= 0) & (position < length)
            at.fail(self.anchor, ~valid, OUT_OF_RANGE)
            with code.when(valid):
                value = at.inner({}).element(Access(updates, source))
                if op.combine != "replace":
                    old = self.read_back(at, position).cast(dtype.compute)
                    value = combiner(op.combine).element(old, value.cast(dtype.compute)).cast(dtype)
                self.write(at, position, value)


class ArgsortFibers(Fibers):
    """A heap sort of the positions, which needs no memory beyond the result.

    If the result is shorter than the input, the heap holds the first positions among those seen so far.
    """

    vectorizes = False

    @property
    def cost(self) -> Size:
        return self.length * 200 + self.position.extent * 10

    def emit(self, emitter: Emitter) -> None:
        code, length, top = emitter.code, emitter.integer(self.length), emitter.code.integer(0)
        with code.loop(0, length) as position:
            self.write(emitter, position, position)
        with code.loop(0, length >> 1) as step:
            parent = (length >> 1) - 1 - step
            self._sink(emitter, self.read_back(emitter, parent), parent, length)
        if self.length not in (0, self.position.extent):
            with (
                code.loop(length, emitter.integer(self.position.extent)) as position,
                code.when(self.precedes(emitter, position, self.read_back(emitter, top))),
            ):
                self._sink(emitter, position, top, length)
        with code.loop(1, length) as step:
            end = length - step
            item = self.read_back(emitter, end)
            self.write(emitter, end, self.read_back(emitter, top))
            self._sink(emitter, item, top, end)

    def _sink(self, emitter: Emitter, item: Value, start: Value, end: Value) -> None:
        """Puts `item` at `start` of the heap that ends at `end`, and lets it sink to its place."""
        code = emitter.code
        hole, sinking = code.variable(start), code.variable(code.constant(True, DType.bool))
        with code.repeat_while(lambda: sinking.get() & (hole.get() * 2 + 1 < end)):
            children = hole.get() * 2 + 1, (hole.get() * 2 + 2).least(end - 1)
            left, right = (self.read_back(emitter, child) for child in children)
            takes_right = self.precedes(emitter, left, right)
            later = takes_right.where(right, left)
            sinking.set(self.precedes(emitter, item, later))
            with code.when(sinking.get()):
                self.write(emitter, hole.get(), later)
                hole.set(takes_right.where(children[1], children[0]))
        self.write(emitter, hole.get(), item)

    def precedes(self, emitter: Emitter, first: Value, second: Value) -> Value:
        assert isinstance(self.anchor.op, Argsort)
        a, b = (
            key.cast(key.dtype.compute) for key in (self.read(emitter, first), self.read(emitter, second))
        )
        if self.anchor.op.descending:
            a, b = b, a
        below, above = ((x < y) | (y.ne(y) & x.eq(x)) for x, y in ((a, b), (b, a)))
        return below | (~above & (first < second))
