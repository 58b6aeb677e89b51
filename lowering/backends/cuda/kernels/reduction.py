"""The kernels for a fusion with reductions. A team of threads shares each row.

Where the rows are too few to fill the GPU, each is cut into parts, with a team for each part. Blocks cannot
wait for each other, so each reduction is then a launch of its own, which leaves one value for each part.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from devir.dialect.definition.access import Access
from devir.dialect.ops.reductions import Reduction
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.alignment import Vectors, consecutive_along, schedule_vectors
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import alignment_of
from devir.lowering.backends.cuda.kernel import GpuKernel, Scratch, Stage, blocks_for
from devir.lowering.backends.cuda.kernels.spans import Span, spans, vector_count
from devir.lowering.backends.cuda.kernels.team import Team, schedule_team, team_size
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import InnerNest, Loop
from devir.runtime.dtypes import DType

# So many blocks keep a large GPU busy.
ENOUGH_BLOCKS = 1024
# The items for each thread that are worth a further part.
ITEMS_PER_PART = 8
# Fewer parts than this do not repay the further launches.
MIN_PARTS = 4
# So many short rows, as the windows of an image are, fill a GPU with one thread each, which needs no barrier.
SHORT_ROW, MANY_ROWS = 256, 1 << 14
# The most elements of a row, and the most instructions for them, that a thread keeps in registers.
MAX_HELD, MAX_HELD_COST = 32, 2000


class ReductionKernel(GpuKernel, name="reduction"):
    """Neighbouring threads take neighbouring rows if those are neighbours in memory, as columns are."""

    @staticmethod
    def suits(fusion: Fusion) -> bool:
        return len(fusion.nest.inner_nests) > 1

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.nest = nest = fusion.nest
        self.graph = fusion.graph
        self.reductions = [access for access in nest.per_row if nest.reduction(access)]
        self.accesses = [*nest.loads, *nest.stores]
        self.within_row = [access for access in self.accesses if not access.counters() <= nest.row_counters]
        self.cost = nest.cost(nest.order)
        self.outer = self._consecutive_last(nest.outer)
        inner = {result: self._consecutive_last(inner.loops) for result, inner in nest.inner_nests.items()}
        self.spread = self._consecutive(self.outer) > max(map(self._consecutive, inner.values()))
        schedule.choose("vector_loop", "outer" if self.spread else "inner")
        self.row_vectors = self._vectors(schedule, "vector_width", self.outer if self.spread else [], most=8)
        names = {access: f"reduction{at}_width" for at, access in enumerate(self.reductions)}
        vectors = {
            result: self._vectors(
                schedule, names[result] if result else "vector_width", [] if self.spread else loops
            )
            for result, loops in inner.items()
        }
        self.spans = {result: spans(inner[result], vectors[result]) for result in inner}
        self.rows = vector_count(self.outer, self.row_vectors)
        items = functools.reduce(sizes.maximum, (vector_count(inner[key], vectors[key]) for key in inner))
        is_direct = self.spread and sizes.at_most(items, SHORT_ROW) and sizes.example(self.rows) >= MANY_ROWS
        best = 1 if is_direct else team_size(self.rows, items, self.spread, self.row_vectors.width)
        self.team_size = schedule_team(schedule, best)
        self.blocks = blocks_for(self.rows * self.team_size)
        self.parts = schedule.choose_size("parts", self._parts(items), range(1, ENOUGH_BLOCKS + 1))

    def _consecutive(self, loops: Sequence[Loop]) -> int:
        return consecutive_along(self.graph, self.within_row, loops[-1]) if loops else 0

    def _consecutive_last(self, loops: list[Loop]) -> list[Loop]:
        return sorted(loops, key=lambda loop: self._consecutive([loop]))

    def _vectors(self, schedule: Schedule, name: str, loops: Sequence[Loop], most: int = 16) -> Vectors:
        if not loops:
            return Vectors()
        moving = [access for access in self.accesses if loops[-1].counter in access.counters()]
        return schedule_vectors(schedule, name, self.graph, moving, loops[-1], self.cost, most)

    def _parts(self, items: Size) -> Size:
        worthwhile = items // (self.team_size * ITEMS_PER_PART)
        parts = sizes.maximum(sizes.minimum(ENOUGH_BLOCKS // sizes.maximum(self.blocks, 1), worthwhile), 1)
        # The example says little of how long a few rows of unbounded length will be.
        may_be_long = isinstance(self.rows, int) and sizes.interval(items)[1] == math.inf
        if may_be_long and len(self.reductions) == 1 and sizes.example(self.blocks) * 32 <= ENOUGH_BLOCKS:
            return parts
        return parts if sizes.example(parts) >= MIN_PARTS else 1

    def dtype_of(self, reduction: Access) -> DType:
        return self.graph.type_of(reduction.value).dtype.compute

    def stages(self) -> list[Stage]:
        if self.parts == 1:
            return [self._stage(None, 1, [])]
        count = sizes.product(loop.extent for loop in self.outer) * self.parts
        partials = [Scratch(self.dtype_of(access), count) for access in self.reductions]
        stages = [
            self._stage(access, self.parts, partials[:at], partials[at])
            for at, access in enumerate(self.reductions)
        ]
        last_parts = self.parts if self.nest.inner_nests[None].loops else 1
        return [*stages, self._stage(None, last_parts, partials)]

    def _stage(
        self, goal: Access | None, parts: Size, reads: list[Scratch], writes: Scratch | None = None
    ) -> Stage:
        return Stage(self.blocks * parts, functools.partial(self._emit, goal, parts), writes, reads)

    def _emit(self, goal: Access | None, parts: Size, emitter: GpuEmitter, partials: list[Pointer]) -> None:
        team, part_count = Team(emitter, self.team_size, self.spread), emitter.integer(parts)
        finished = dict(zip(self.reductions, partials, strict=False))
        for span in spans(self.outer, self.row_vectors):
            with team.rows(emitter.integer(span.items), part_count) as (number, part, exists):
                _Row(self, emitter, team, span, number, part, part_count).emit(goal, finished, exists)


class _Row:
    """One team's work on its part of a row."""

    def __init__(
        self,
        kernel: ReductionKernel,
        emitter: Emitter,
        team: Team,
        span: Span,
        number: Value,
        part: Value,
        parts: Value,
    ) -> None:
        self.kernel, self.team, self.code, self.part = kernel, team, team.code, part
        self.emitter = span.at(emitter, number)
        self.first, self.stride = part * team.size + team.member, parts * team.size
        # How many rows come before this one.
        self.position = self.emitter.integer(span.outer_points * span.start) + number * span.width
        self.held: dict[tuple[Span, int], Emitter] = {}

    def emit(self, goal: Access | None, finished: dict[Access, Pointer], exists: Value) -> None:
        """Writes this part's value of the reduction `goal`, or else its part of the result."""
        nest, emitter = self.kernel.nest, self.emitter
        for access in nest.per_row:
            node = nest.reduction(access)
            if node is None:
                emitter.element(access)
                continue
            assert isinstance(node.op, Reduction)
            total = self._reduce(nest.inner_nests[access], node.op, finished.get(access))
            if access == goal:
                partial, alignment = self._partial(emitter.output, self.part)
                return partial.store(total, exists & self.team.member.eq(0), alignment)
            emitter.known[access] = total.cast(node.type.dtype)

        def write(at: Emitter, is_own: Value) -> None:
            at.element(nest.root)
            with self.code.when(exists & is_own):
                at.inner({}).store_results(nest.root)

        self._run_loops(nest.inner_nests[None], write)

    def _partial(self, partials: Pointer, part: Value) -> tuple[Pointer, int]:
        width = self.emitter.width
        offset = self.position * self.emitter.integer(self.kernel.parts) + part * width
        return partials + offset, alignment_of(partials.dtype, width)

    def _reduce(self, inner: InnerNest, op: Reduction, partials: Pointer | None) -> Value:
        assert inner.result is not None
        code, dtype, combine = self.code, self.kernel.dtype_of(inner.result), op.combine.element
        total = code.variable(code.constant(op.identity(dtype), dtype).spread(self.emitter.width))

        def accumulate(at: Emitter, is_own: Value) -> None:
            value = at.element(inner.element).cast(dtype).spread(at.width)
            value = value if self.kernel.spread else value.fold(combine)
            total.set(is_own.where(combine(total.get(), value), total.get()))

        if partials is None:
            self._run_loops(inner, accumulate)
        else:
            with code.loop(self.team.member, self.emitter.integer(self.kernel.parts), self.team.size) as part:
                partial, alignment = self._partial(partials, part)
                total.set(combine(total.get(), partial.load(self.emitter.width, alignment=alignment)))
        return self.team.reduce(total.get(), combine)

    def _run_loops(self, inner: InnerNest, body: Callable[[Emitter, Value], None]) -> None:
        """Runs `body` on this thread's items, and perhaps on others, of which it is told."""
        for span in self.kernel.spans[inner.result]:
            steps = self._held_steps(span)
            if steps is None:
                with self.code.loop(self.first, self.emitter.integer(span.items), self.stride) as item:
                    body(span.at(self.emitter, item), self.code.constant(True, DType.bool))
                continue
            count = self.emitter.integer(span.items)
            for step in range(steps):
                item = self.first + self.stride * step
                if (span, step) not in self.held:
                    self.held[span, step] = span.at(self.emitter, item.least(count - 1))
                body(self.held[span, step], item < count)

    def _held_steps(self, span: Span) -> int | None:
        """A short span needs no loop. Later loops then find its elements in registers."""
        kernel = self.kernel
        steps = sizes.ceildiv(span.items, kernel.team_size)
        if kernel.parts != 1 or not isinstance(span.items, int) or not isinstance(steps, int):
            return None
        elements = steps * span.width * self.emitter.width
        return steps if elements <= MAX_HELD and elements * kernel.cost <= MAX_HELD_COST else None
