"""The kernel for a fusion of pointwise ops and views. Each thread computes one vector of the result."""

from __future__ import annotations

import contextlib

from devir.dialect.symbolic import sizes
from devir.lowering.backends.cuda.alignment import Vectors, consecutive_along, schedule_vectors
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.kernel import GpuKernel, Stage, blocks_for
from devir.lowering.backends.cuda.kernels.spans import spans, vector_count
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop

# Where an input is transposed, so many neighbouring threads read along it, and the rest of the warp writes
# along the result. Both then use whole 32-byte sectors of memory.
TILE = 8


class PointwiseKernel(GpuKernel, name="pointwise"):
    can_share_launch = True

    @staticmethod
    def suits(fusion: Fusion) -> bool:
        return len(fusion.nest.inner_nests) == 1

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.nest = nest = fusion.nest
        self.vectors = Vectors()
        if nest.outer:
            accesses = [*nest.loads, *nest.stores]
            self.vectors = schedule_vectors(
                schedule, "vector_width", nest.graph, accesses, nest.outer[-1], nest.cost(nest.order)
            )
        self.tiled = self._choose_tiled()
        self.tile = 1
        if self.tiled:
            self.tile = schedule.choose("tile", TILE * min(self.vectors.width, 2), (1, 2, 4, 8, 16, 32))
        self.loops = [
            Loop(loop.counter, sizes.ceildiv(loop.extent, self.tile), loop.absorbed)
            if loop is self.tiled
            else loop
            for loop in nest.outer
        ]

    def _choose_tiled(self) -> Loop | None:
        """The loop along which the inputs are consecutive that are scattered along the result's last."""
        graph, loops = self.nest.graph, self.nest.outer
        scattered = [
            load
            for load in self.nest.loads
            if loops
            and loops[-1].counter in load.counters()
            and not consecutive_along(graph, [load], loops[-1])
        ]
        long = [loop for loop in loops[:-1] if sizes.example(loop.extent) >= TILE]
        best = max(long, key=lambda loop: consecutive_along(graph, scattered, loop), default=None)
        return best if best and consecutive_along(graph, scattered, best) else None

    def stages(self) -> list[Stage]:
        return [Stage(blocks_for(vector_count(self.loops, self.vectors) * self.tile), self._emit)]

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code, root = emitter.code, self.nest.root
        for span in spans(self.loops, self.vectors):
            with (
                code.grid_loop(emitter.integer(span.items * self.tile)) as item,
                contextlib.ExitStack() as within,
            ):
                at = span.at(emitter, item // self.tile)
                if self.tiled:
                    position = at.bound[self.tiled.counter] * self.tile + item % self.tile
                    within.enter_context(code.when(position < at.integer(self.tiled.extent)))
                    at = at.inner({self.tiled.counter: position})
                at.store_results(root)
