"""Numbers the points of a loop nest, so that threads with neighbouring numbers touch neighbouring memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.alignment import Vectors
from devir.lowering.codegen.emitter import Emitter, coordinates
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.loop_nest import Loop


@dataclass(frozen=True)
class Span:
    """The points of `loops` at `steps` vectors of the last loop, from `start` on. An item is one vector."""

    loops: tuple[Loop, ...]
    start: Size = 0
    steps: Size = 1
    width: int = 1

    @property
    def outer_points(self) -> Size:
        return sizes.product(loop.extent for loop in self.loops[:-1])

    @property
    def items(self) -> Size:
        return self.outer_points * self.steps

    def at(self, emitter: Emitter, item: Value) -> Emitter:
        emitter = emitter.inner(
            {counter: emitter.code.integer(0) for loop in self.loops for counter in loop.absorbed}
        )
        if not self.loops:
            return emitter
        *others, last = self.loops
        *position, step = coordinates(emitter, item, [*(loop.extent for loop in others), self.steps])
        emitter = emitter.inner({loop.counter: at for loop, at in zip(others, position, strict=True)})
        first = emitter.integer(self.start) + step * self.width
        return (
            emitter.along(last.counter, first, self.width)
            if self.width > 1
            else emitter.inner({last.counter: first})
        )


def spans(loops: Sequence[Loop], vectors: Vectors) -> list[Span]:
    """A wide span and a narrow one, less any that is certain to be empty."""
    if not loops:
        return [Span(())]
    wide = Span(tuple(loops), 0, vectors.covered // vectors.width, vectors.width)
    narrow = Span(tuple(loops), vectors.covered, loops[-1].extent - vectors.covered)
    return [span for span in (wide, narrow) if span.items != 0]


def vector_count(loops: Sequence[Loop], vectors: Vectors) -> Size:
    """About as many items as `spans` has, when its vectors are aligned. It is 0 only if there are none."""
    extents = [loop.extent for loop in loops]
    return sizes.product([*extents[:-1], *(sizes.ceildiv(last, vectors.width) for last in extents[-1:])])
