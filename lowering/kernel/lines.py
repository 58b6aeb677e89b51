"""Ops that work through one dimension in order. Each line along it is the work of one thread."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect import sizes
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.op import Op, replaced
from devir.dialect.ops.indexing import OUT_OF_RANGE, Scatter
from devir.dialect.ops.ordering import Argsort, PartialArgsort, Scan
from devir.dialect.ops.pointwise import combiner
from devir.dialect.ops.views import broadcast_index, unflatten
from devir.dialect.sizes import Counter, Size
from devir.lowering.kernel.access import Access, counting, loops_of
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope
from devir.runtime.dtypes import DType


class Lines:
    """`emit` wants `counters` bound. If `vectorizes`, the last of them may run along a vector."""

    vectorizes = True

    def __init__(self, region: Region, anchor: Node) -> None:
        self.region, self.anchor = region, anchor
        self.dim: int = anchor.op.dim  # type: ignore[attr-defined]
        self.length = anchor.type.shape[self.dim]
        self.position = Counter("position", region.graph.type_of(anchor.inputs[0]).shape[self.dim])
        self.index = counting("i", replaced(anchor.type.shape, self.dim, 1))
        self.counters = loops_of(self.index)

    @property
    def cost(self) -> Size:
        """Of a line, in instructions."""
        return self.length * 4

    def along(self, value: ir.Value) -> Access:
        return Access(value, replaced(self.index, self.dim, self.position.expr))

    def read(self, scope: Scope, position: Lanes) -> Lanes:
        """From the first input."""
        return scope.inner({self.position: position}).element(self.along(self.anchor.inputs[0]))

    def read_back(self, scope: Scope, position: Lanes) -> Lanes:
        return scope.inner({self.position: position}).load(scope.output, self.along(self.anchor.result))

    def write(self, scope: Scope, position: Lanes, value: Lanes) -> None:
        scope.inner({self.position: position}).store(self.along(self.anchor.result), value)

    def emit(self, scope: Scope) -> None:
        raise NotImplementedError


class ScanLines(Lines):
    def read(self, scope: Scope, position: Lanes) -> Lanes:
        op, value = self.anchor.op, super().read(scope, position)
        assert isinstance(op, Scan)
        return value.cast(value.dtype.compute) + 0 if op.starts_at_zero(value.dtype) else value

    def emit(self, scope: Scope) -> None:
        op, code, dtype = self.anchor.op, scope.code, self.anchor.type.dtype
        assert isinstance(op, Scan)
        total = code.variable(code.constant(0, op.accumulator(dtype)).spread(scope.width))
        with code.loop(0, scope.integer(self.length)) as position:
            value = self.read(scope, position).cast(op.accumulator(dtype))
            total.set(position.eq(0).where(value, combiner(op.combine).element(total.get(), value)))
            self.write(scope, position, total.get().cast(dtype))


class ScatterLines(Lines):
    """Where the result is written over the first input, `Region.overwrites`, that needs no copying."""

    @property
    def updates(self) -> Sequence[Size]:
        return self.region.graph.type_of(self.anchor.inputs[1]).shape

    @property
    def cost(self) -> Size:
        return sizes.product(self.updates) * 6 + (0 if self.region.overwrites else self.length * 2)

    def emit(self, scope: Scope) -> None:
        op, code, dtype = self.anchor.op, scope.code, self.anchor.type.dtype
        assert isinstance(op, Scatter)
        _, index, updates = self.anchor.inputs
        length = scope.integer(self.length)
        if not self.region.overwrites:
            with code.loop(0, length) as position:
                self.write(scope, position, self.read(scope, position))
        update = Counter("update", sizes.product(self.updates))
        within = unflatten(update.expr, tuple(self.updates))
        source = broadcast_index(replaced(self.index, self.dim, *within), scope.graph.type_of(updates).shape)
        with code.loop(0, scope.integer(update.extent)) as number:
            at = scope.inner({update: number})
            position = at.element(Access(index, within)).cast(DType.int64)
            valid = (position >= 0) & (position < length)
            at.fail(self.anchor, ~valid, OUT_OF_RANGE)
            with code.when(valid):
                value = at.inner({}).element(Access(updates, source))
                if op.combine != "replace":
                    old = self.read_back(at, position).cast(dtype.compute)
                    value = combiner(op.combine).element(old, value.cast(dtype.compute)).cast(dtype)
                self.write(at, position, value)


class ArgsortLines(Lines):
    """A heap sort of the positions, which needs no memory beyond the result.

    If the result is shorter than the input, the heap holds the first positions among those seen so far.
    """

    vectorizes = False

    @property
    def cost(self) -> Size:
        return self.length * 200 + self.position.extent * 10

    def emit(self, scope: Scope) -> None:
        code, length, top = scope.code, scope.integer(self.length), scope.code.integer(0)
        with code.loop(0, length) as position:
            self.write(scope, position, position)
        with code.loop(0, length >> 1) as step:
            parent = (length >> 1) - 1 - step
            self._sink(scope, self.read_back(scope, parent), parent, length)
        if self.length not in (0, self.position.extent):
            with (
                code.loop(length, scope.integer(self.position.extent)) as position,
                code.when(self.precedes(scope, position, self.read_back(scope, top))),
            ):
                self._sink(scope, position, top, length)
        with code.loop(1, length) as step:
            end = length - step
            item = self.read_back(scope, end)
            self.write(scope, end, self.read_back(scope, top))
            self._sink(scope, item, top, end)

    def _sink(self, scope: Scope, item: Lanes, start: Lanes, end: Lanes) -> None:
        """Puts `item` at `start` of the heap that ends at `end`, and lets it sink to its place."""
        code = scope.code
        hole, sinking = code.variable(start), code.variable(code.constant(True, DType.bool))
        with code.repeat_while(lambda: sinking.get() & (hole.get() * 2 + 1 < end)):
            children = hole.get() * 2 + 1, (hole.get() * 2 + 2).least(end - 1)
            left, right = (self.read_back(scope, child) for child in children)
            takes_right = self.precedes(scope, left, right)
            later = takes_right.where(right, left)
            sinking.set(self.precedes(scope, item, later))
            with code.when(sinking.get()):
                self.write(scope, hole.get(), later)
                hole.set(takes_right.where(children[1], children[0]))
        self.write(scope, hole.get(), item)

    def precedes(self, scope: Scope, first: Lanes, second: Lanes) -> Lanes:
        assert isinstance(self.anchor.op, Argsort)
        a, b = (key.cast(key.dtype.compute) for key in (self.read(scope, first), self.read(scope, second)))
        if self.anchor.op.descending:
            a, b = b, a
        below, above = ((x < y) | (y.ne(y) & x.eq(x)) for x, y in ((a, b), (b, a)))
        return below | (~above & (first < second))


LINES: dict[type[Op], type[Lines]] = {
    Argsort: ArgsortLines,
    PartialArgsort: ArgsortLines,
    Scan: ScanLines,
    Scatter: ScatterLines,
}
