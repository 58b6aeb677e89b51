"""The kernel for a fusion of pointwise ops, views and reductions."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

from devir.dialect.ops.reductions import Reduction, Sum
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.kernels.nontemporal import Streams
from devir.lowering.backends.cpu.target import Target, private_cache_bytes
from devir.lowering.backends.cpu.work import Grid, Work, vector_loop
from devir.lowering.codegen.emitter import Emitter, stride_of
from devir.lowering.codegen.loop_nest import Loop, LoopNest, Sweep, cost_of
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.access import Access

# A sum starts afresh after so many steps and adds up the partial sums, which bounds its rounding error.
SUM_BLOCK = 512
# What a load or store with scattered lanes costs, per lane.
SCATTER_COST = 2
# A step of at most this cost waits for its accumulator, as long as it would take to fill so many registers.
LIGHT_STEP, STEP_OVERHEAD = 12, 2
# An op that costs this much is kept for the row's last sweep rather than computed again.
WORTH_KEEPING = 8


class LoopNestKernel:
    """Vectors run either across rows, along `self.across`, or else along each sweep's innermost loop."""

    def __init__(self, nest: LoopNest, target: Target) -> None:
        self.nest = nest
        self.lanes = target.lanes()
        self.across = self._choose_across()
        step_cost = nest.cost(nest.order) if len(nest.sweeps) > 1 else math.inf
        width = self._width(self.across, step_cost) if self.across else 1
        self.grid = Grid([loop for loop in nest.outer if loop is not self.across], self.across, width)
        self.kept = self._choose_kept()
        self.streams = Streams.choose(nest, self.across)
        computing_kept = next((sweep for sweep in nest.sweeps.values() if self.kept in sweep.needs), None)
        self.longest = computing_kept or max(nest.sweeps.values(), key=lambda sweep: nest.cost(sweep.needs))

    @property
    def work(self) -> Work:
        nest = self.nest
        cost = sizes.total(
            nest.cost(sweep.needs) * sizes.product(loop.extent for loop in sweep.loops)
            for sweep in nest.sweeps.values()
        )
        if self.across:
            scattered = nest.scattered(self.across.counter) * SCATTER_COST * self.lanes
            cost = (cost + nest.cost(nest.per_row) + scattered) * sizes.ceildiv(self.grid.width, self.lanes)
        else:
            cost = sizes.floordiv(cost, self.lanes) + nest.cost(nest.per_row) + 10 * len(nest.sweeps)
        return Work(self.grid.items, cost)

    def _choose_across(self) -> Loop | None:
        nest = self.nest

        def cost_per_element(loop: Loop) -> float:
            length = max(sizes.example(loop.extent), 1)
            step = nest.cost(nest.order) + nest.scattered(loop.counter) * SCATTER_COST * self.lanes
            return step * math.ceil(length / self.lanes) / length

        along = [cost_per_element(sweep.loops[-1]) for sweep in nest.sweeps.values() if sweep.loops]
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
        """The costliest element that the last sweep shares with an earlier one. It waits in the output."""
        nest, fusion = self.nest, self.nest.fusion
        *earlier, last = nest.sweeps.values()
        shared = [
            (cost_of(node.op), access)
            for access in last.needs
            if (node := fusion.member(access.value)) and node.type.dtype is fusion.root.type.dtype
            if not access.guards
            and any(access in sweep.needs and sweep.loops == last.loops for sweep in earlier)
        ]
        cost, access = max(reversed(shared), key=lambda pair: pair[0], default=(0, None))
        return access if cost >= WORTH_KEEPING else None

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        loops = [*self.nest.outer, *(loop for sweep in self.nest.sweeps.values() for loop in sweep.loops)]
        emitter = emitter.inner(
            {counter: emitter.code.integer(0) for loop in loops for counter in loop.absorbed}
        )
        self.grid.emit(emitter, begin, end, self._row)
        if self.streams:
            self.streams.finish()

    def _row(self, emitter: Emitter) -> None:
        nest = self.nest
        holds_kept = False

        def element(sweep: Sweep, at: Emitter) -> Value:
            keeps = self.kept in sweep.needs and sweep.loops == nest.sweeps[None].loops
            if self.kept and keeps and holds_kept:
                at.known[self.kept] = at.load(at.output, nest.root)
            if sweep is self.longest:
                self._prefetch_next_row(at, sweep)
            value = at.element(sweep.element)
            if self.kept and keeps and not holds_kept:
                at.store(nest.root, at.element(self.kept))
            return value

        for access in nest.per_row:
            if node := nest.reduction(access):
                assert isinstance(node.op, Reduction)
                sweep = nest.sweeps[access]
                total = self._reduce(emitter, sweep, node.op, functools.partial(element, sweep))
                emitter.known[access] = total.cast(node.type.dtype)
                holds_kept |= self.kept in sweep.needs and sweep.loops == nest.sweeps[None].loops
            elif not access.guards:  # The others may lie in a branch.
                emitter.element(access)
        last = nest.sweeps[None]
        if self.streams:
            return self.streams.store(emitter, element(last, emitter))
        width = self._width(last.loops[-1], math.inf) if last.loops and not self.across else 1
        self._sweep(emitter, last, width, lambda at: at.store(nest.root, element(last, at)))

    def _prefetch_next_row(self, emitter: Emitter, sweep: Sweep) -> None:
        """Of several sweeps only one reaches memory, which would otherwise idle during the others."""
        nest = self.nest
        streams = sizes.example(nest.fusion.root.type.nbytes) > private_cache_bytes() // 2
        if len(nest.sweeps) == 1 or self.across or not (streams and nest.outer and sweep.loops):
            return
        buffers = [(emitter.inputs[access.value], access) for access in sweep.needs if nest.is_load(access)]
        buffers += [(emitter.output, nest.root)] if sweep.loops == nest.sweeps[None].loops else []
        for base, access in buffers:
            offset = access.offset(nest.graph)
            step = stride_of(offset, nest.outer[-1].counter)
            if (
                step is not None
                and step != 0
                and not access.looks_up
                and stride_of(offset, sweep.loops[-1].counter) == 1
            ):
                for lane in range(0, emitter.width, 64 // base.dtype.itemsize):
                    (base + emitter.integer(offset + step + lane)).prefetch(locality=3)

    def _reduce(
        self, emitter: Emitter, sweep: Sweep, op: Reduction, element: Callable[[Emitter], Value]
    ) -> Value:
        assert sweep.result is not None
        code, dtype = emitter.code, emitter.graph.type_of(sweep.result.value).dtype.compute
        width = (
            self._width(sweep.loops[-1], self.nest.cost(sweep.needs))
            if sweep.loops and not self.across
            else 1
        )
        identity = code.constant(op.identity(dtype), dtype).spread(max(width, emitter.width))
        total, partial = code.variable(identity), code.variable(identity)

        def accumulate(at: Emitter) -> None:
            combined = op.combine.element(partial.get(), element(at).cast(dtype))
            partial.set(at.mask.where(combined, partial.get()) if at.mask and width > 1 else combined)

        def flush() -> None:
            total.set(op.combine.element(total.get(), partial.get()))
            partial.set(identity)

        steps = sizes.product(loop.extent for loop in sweep.loops)
        in_blocks = isinstance(op, Sum) and dtype.is_float and not sizes.at_most(steps, SUM_BLOCK * width)
        self._sweep(emitter, sweep, width, accumulate, flush if in_blocks else None)
        result = (total if in_blocks else partial).get()
        return result.fold(op.combine.element) if width > 1 else result

    def _sweep(
        self,
        emitter: Emitter,
        sweep: Sweep,
        width: int,
        body: Callable[[Emitter], None],
        flush: Callable[[], None] | None = None,
    ) -> None:
        """Runs `body` at each point, and `flush` after each block of points."""
        code = emitter.code
        if not sweep.loops:
            return body(emitter.inner({}))
        with contextlib.ExitStack() as nested:
            for loop in sweep.loops[:-1]:
                emitter = emitter.inner(
                    {loop.counter: nested.enter_context(code.loop(0, emitter.integer(loop.extent)))}
                )
            last = sweep.loops[-1]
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
