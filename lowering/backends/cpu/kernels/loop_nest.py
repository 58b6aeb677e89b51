"""The kernel for a fusion of pointwise ops, views and reductions."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.access import Access, stride_of
from devir.dialect.graph import Node
from devir.dialect.ops.reductions import Reduction, Sum
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.kernels.nontemporal import NontemporalStores
from devir.lowering.backends.cpu.kernels.split_reduction import split_reduction
from devir.lowering.backends.cpu.work import Grid, WorkItems, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.value import Value
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import InnerNest, Loop

# A sum starts afresh after so many steps and adds up the partial sums, which bounds its rounding error.
SUM_BLOCK = 512
# What a load or store with scattered lanes costs, per lane.
SCATTER_COST = 2
# A step of at most this cost waits for its accumulator, as long as it would take to fill so many registers.
LIGHT_STEP, STEP_OVERHEAD = 12, 2
# An op that costs this much is kept for the row's last loops rather than computed again.
WORTH_KEEPING = 8
WIDTHS = (2, 4, 8, 16, 32, 64)


class LoopNestKernel(CpuKernel, name="loop_nest"):
    """Vectors run either across rows, along `self.across`, or else along each inner nest's last loop."""

    prepares = (Reduction,)

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        assert isinstance(node.op, Reduction)
        return split_reduction(node.op, *inputs_of(builder, node))

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.nest = nest = fusion.nest
        self.lanes = self.target.lanes()
        choices = {f"outer{at}": loop for at, loop in enumerate(nest.outer)}
        best = self._choose_across()
        best_name = next((name for name, loop in choices.items() if loop is best), "inner")
        self.across = choices.get(schedule.choose("vector_loop", best_name, [*choices, "inner"]))
        width, self.widths = 1, dict.fromkeys(nest.inner_nests, 1)
        if self.across:
            step_cost = nest.cost(nest.order) if len(nest.inner_nests) > 1 else math.inf
            width = schedule.choose("vector_width", self._width(self.across, step_cost), WIDTHS)
        for at, (result, inner) in enumerate(nest.inner_nests.items()):
            if inner.loops and not self.across:
                name, cost = (
                    (f"reduction{at}_width", nest.cost(inner.needs)) if result else ("vector_width", math.inf)
                )
                self.widths[result] = schedule.choose(name, self._width(inner.loops[-1], cost), WIDTHS)
        self.grid = Grid([loop for loop in nest.outer if loop is not self.across], self.across, width)
        self.kept = self._choose_kept()
        self.nontemporal = NontemporalStores.choose(nest, self.across, self.target, schedule)
        computing_kept = next(
            (inner for inner in nest.inner_nests.values() if self.kept in inner.needs), None
        )
        self.longest = computing_kept or max(
            nest.inner_nests.values(), key=lambda inner: nest.cost(inner.needs)
        )

    @property
    def work(self) -> WorkItems:
        nest = self.nest
        cost = sizes.total(
            nest.cost(inner.needs) * sizes.product(loop.extent for loop in inner.loops)
            for inner in nest.inner_nests.values()
        )
        if self.across:
            scattered = nest.scattered(self.across.counter) * SCATTER_COST * self.lanes
            cost = (cost + nest.cost(nest.per_row) + scattered) * sizes.ceildiv(self.grid.width, self.lanes)
        else:
            cost = sizes.floordiv(cost, self.lanes) + nest.cost(nest.per_row) + 10 * len(nest.inner_nests)
        return WorkItems(self.grid.items, cost)

    def _choose_across(self) -> Loop | None:
        nest = self.nest

        def cost_per_element(loop: Loop) -> float:
            length = max(sizes.example(loop.extent), 1)
            step = nest.cost(nest.order) + nest.scattered(loop.counter) * SCATTER_COST * self.lanes
            return step * math.ceil(length / self.lanes) / length

        along = [cost_per_element(inner.loops[-1]) for inner in nest.inner_nests.values() if inner.loops]
        # Any loop but the innermost strides through memory, so it must win by a margin.
        margins = {loop: 1 if loop is nest.outer[-1] else 2 for loop in reversed(nest.outer)}
        best = min(margins, key=lambda loop: cost_per_element(loop) * margins[loop], default=None)
        return best if best and (not along or cost_per_element(best) < max(along)) else None

    def _width(self, loop: Loop, cost: float) -> int:
        """Several registers hide the latency of an accumulation, where the step is too light to hide it."""
        longest = sizes.interval(loop.extent)[1]
        if longest <= self.lanes:
            return max(2, 1 << (int(longest) - 1).bit_length())
        if cost > LIGHT_STEP:
            return self.lanes
        length = sizes.example(loop.extent)
        choices = (self.lanes, 2 * self.lanes, 4 * self.lanes)
        return min(
            choices, key=lambda width: math.ceil(length / width) * (width + STEP_OVERHEAD * self.lanes)
        )

    def _choose_kept(self) -> Access | None:
        """The costliest element that the last nest shares with an earlier one. It waits in the output."""
        nest, fusion = self.nest, self.nest.fusion
        *earlier, last = nest.inner_nests.values()
        shared = [
            (node.op.cost, access)
            for access in last.needs
            if (node := fusion.member(access.value)) and node.type.dtype is fusion.root.type.dtype
            if not access.guards
            and any(access in inner.needs and inner.loops == last.loops for inner in earlier)
        ]
        cost, access = max(reversed(shared), key=lambda pair: pair[0], default=(0, None))
        return access if cost >= WORTH_KEEPING else None

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        loops = [
            *self.nest.outer,
            *(loop for inner in self.nest.inner_nests.values() for loop in inner.loops),
        ]
        emitter = emitter.inner(
            {counter: emitter.code.integer(0) for loop in loops for counter in loop.absorbed}
        )
        self.grid.emit(emitter, begin, end, self._row)
        if self.nontemporal:
            self.nontemporal.finish()

    def _row(self, emitter: Emitter) -> None:
        nest = self.nest
        holds_kept = False

        def element(inner: InnerNest, at: Emitter) -> Value:
            keeps = self.kept in inner.needs and inner.loops == nest.inner_nests[None].loops
            if self.kept and keeps and holds_kept:
                at.known[self.kept] = at.load(at.output, nest.root)
            if inner is self.longest:
                self._prefetch_next_row(at, inner)
            value = at.element(inner.element)
            if self.kept and keeps and not holds_kept:
                at.store(nest.root, at.element(self.kept))
            return value

        for access in nest.per_row:
            if node := nest.reduction(access):
                assert isinstance(node.op, Reduction)
                inner = nest.inner_nests[access]
                total = self._reduce(emitter, inner, node.op, functools.partial(element, inner))
                emitter.known[access] = total.cast(node.type.dtype)
                holds_kept |= self.kept in inner.needs and inner.loops == nest.inner_nests[None].loops
            elif not access.guards:  # The others may lie in a branch.
                emitter.element(access)
        last = nest.inner_nests[None]
        if self.nontemporal:
            return self.nontemporal.store(emitter)

        def store(at: Emitter) -> None:
            element(last, at)
            at.store_results(nest.root)

        self._run_loops(emitter, last, self.widths[None], store)

    def _prefetch_next_row(self, emitter: Emitter, inner: InnerNest) -> None:
        """Of several inner nests only one reaches memory, which would otherwise idle during the others."""
        nest = self.nest
        is_large = sizes.example(nest.fusion.root.type.nbytes) > self.target.private_cache_bytes // 2
        if len(nest.inner_nests) == 1 or self.across or not (is_large and nest.outer and inner.loops):
            return
        buffers = [(emitter.inputs[access.value], access) for access in inner.needs if nest.is_load(access)]
        if inner.loops == nest.inner_nests[None].loops:
            buffers += [(emitter.outputs[access.value], access) for access in nest.stores]
        for base, access in buffers:
            offset = access.offset(nest.graph)
            step = stride_of(offset, nest.outer[-1].counter)
            if (
                step is not None
                and step != 0
                and not access.looks_up
                and stride_of(offset, inner.loops[-1].counter) == 1
            ):
                for lane in range(0, emitter.width, 64 // base.dtype.itemsize):
                    (base + emitter.integer(offset + step + lane)).prefetch(locality=3)

    def _reduce(
        self, emitter: Emitter, inner: InnerNest, op: Reduction, element: Callable[[Emitter], Value]
    ) -> Value:
        assert inner.result is not None
        code, dtype = emitter.code, emitter.graph.type_of(inner.result.value).dtype.compute
        width = self.widths[inner.result]
        identity = code.constant(op.identity(dtype), dtype).spread(max(width, emitter.width))
        total, partial = code.variable(identity), code.variable(identity)

        def accumulate(at: Emitter) -> None:
            combined = op.combine.element(partial.get(), element(at).cast(dtype))
            partial.set(at.mask.where(combined, partial.get()) if at.mask and width > 1 else combined)

        def flush() -> None:
            total.set(op.combine.element(total.get(), partial.get()))
            partial.set(identity)

        steps = sizes.product(loop.extent for loop in inner.loops)
        in_blocks = isinstance(op, Sum) and dtype.is_float and not sizes.at_most(steps, SUM_BLOCK * width)
        self._run_loops(emitter, inner, width, accumulate, flush if in_blocks else None)
        result = (total if in_blocks else partial).get()
        return result.fold(op.combine.element) if width > 1 else result

    def _run_loops(
        self,
        emitter: Emitter,
        inner: InnerNest,
        width: int,
        body: Callable[[Emitter], None],
        flush: Callable[[], None] | None = None,
    ) -> None:
        """Runs `body` at each point, and `flush` after each block of points."""
        code = emitter.code
        if not inner.loops:
            return body(emitter.inner({}))
        with contextlib.ExitStack() as nested:
            for loop in inner.loops[:-1]:
                emitter = emitter.inner(
                    {loop.counter: nested.enter_context(code.loop(0, emitter.integer(loop.extent)))}
                )
            last = inner.loops[-1]
            start, stop = code.integer(0), emitter.integer(last.extent)
            if flush:
                start = nested.enter_context(code.loop(0, stop, SUM_BLOCK * width))
                stop = stop.least(start + SUM_BLOCK * width)
            if width > 1:
                vector_loop(emitter, last.counter, start, stop, width, last.extent, body)
            else:
                with code.loop(start, stop) as position:
                    body(emitter.inner({last.counter: position}))
            if flush:
                flush()
