"""The kernels for scans, sorts and scatters, which share each fiber among many threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from devir.dialect.definition.access import Access, broadcast_index, counting, loops_of, unflatten
from devir.dialect.definition.op import Role, replaced
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.indexing import OUT_OF_RANGE, Scatter
from devir.dialect.ops.ordering import Argsort, Scan
from devir.dialect.ops.pointwise.arithmetic import combiner
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.kernel import GpuKernel, Scratch, Stage, blocks_for
from devir.lowering.backends.cuda.kernels.few_updates import FewUpdates
from devir.lowering.backends.cuda.kernels.spans import Span
from devir.lowering.backends.cuda.kernels.team import Team, schedule_team, team_size
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.scan_sort_scatter import ArgsortFibers, Fibers, ScanFibers
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType


def _span(counters: list[Counter]) -> Span:
    loops = tuple(Loop(counter, counter.extent) for counter in counters)
    return Span(loops, steps=loops[-1].extent if loops else 1)


class _FibersKernel(GpuKernel):
    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        return True


class _TeamPerFiber(_FibersKernel):
    def __init__(self, fusion: Fusion, schedule: Schedule, fibers: Fibers, spread: bool) -> None:
        super().__init__(fusion, schedule)
        self.span, self.spread = _span(fibers.counters), spread
        self.size = schedule_team(schedule, team_size(self.span.items, fibers.length, spread))

    def stages(self) -> list[Stage]:
        return [Stage(blocks_for(self.span.items * self.size), self._emit)]

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def each(self, emitter: GpuEmitter) -> Iterator[tuple[Team, Emitter, Value]]:
        team = Team(emitter, self.size, self.spread)
        with team.rows(emitter.integer(self.span.items)) as (number, _, exists):
            yield team, self.span.at(emitter, number), exists


class ScanKernel(_TeamPerFiber, name="scan"):
    """A team takes one element for each member at a time, and carries their total on."""

    computes = (Scan,)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        self.fibers = ScanFibers(fusion)
        spread = sizes.product(fusion.root.type.shape[self.fibers.dim + 1 :]) != 1
        super().__init__(fusion, schedule, self.fibers, spread)

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        op, fibers, dtype = self.fusion.root.op, self.fibers, self.fusion.root.type.dtype
        assert isinstance(op, Scan)
        wide, combine = op.accumulator(dtype), combiner(op.combine).element
        code, length = emitter.code, emitter.integer(fibers.length)
        carried = code.variable(code.constant(0, wide))
        with self.each(emitter) as (team, fiber, exists), code.loop(0, length, team.size) as start:
            position = start + team.member
            scanned = team.scan(fibers.read(fiber, position.least(length - 1)).cast(wide), combine)
            running, total = (start.eq(0).where(value, combine(carried.get(), value)) for value in scanned)
            carried.set(total)
            with code.when(exists & (position < length)):
                fibers.write(fiber, position, running.cast(dtype))


class BitonicSortKernel(_TeamPerFiber, name="bitonic_sort"):
    """A bitonic sort of the positions. Every comparison ascends, so those past the end can be left out."""

    computes = (Argsort,)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        self.fibers = ArgsortFibers(fusion)
        super().__init__(fusion, schedule, self.fibers, spread=False)

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        fibers = self.fibers
        code, length = emitter.code, emitter.integer(fibers.length)
        with self.each(emitter) as (team, fiber, exists):
            with code.loop(team.member, exists.where(length, 0), team.size) as position:
                fibers.write(fiber, position, position)
            # Runs of `run` elements are sorted, and each pair of them is being merged.
            run, gap = code.variable(1), code.variable(1)
            with code.repeat_while(lambda: run.get() < length):
                code.barrier()
                sorted_run, step = run.get(), gap.get()
                with code.loop(team.member, exists.where((length + step) >> 1, 0), team.size) as pair:
                    low = pair + (pair & -step)
                    high = low ^ step.eq(sorted_run).where(step * 2 - 1, step)
                    with code.when(high < length):
                        first, second = fibers.read_back(fiber, low), fibers.read_back(fiber, high)
                        with code.when(fibers.precedes(fiber, second, first)):
                            fibers.write(fiber, low, second)
                            fibers.write(fiber, high, first)
                run.set(step.eq(1).where(sorted_run * 2, sorted_run))
                gap.set(step.eq(1).where(sorted_run * 2, step >> 1))


class ScatterKernel(_FibersKernel, name="scatter"):
    """Links the updates of each position into a list, which each element of the result then walks.

    That takes one kind of atomic for every dtype and every way to combine, and lets the last update win.
    """

    computes = (Scatter,)

    @staticmethod
    def takes_prologue(graph: Graph, anchor: Node, position: int, nodes: Sequence[Node]) -> bool:
        """The updates, if each is computed once."""
        assert isinstance(anchor.op, Scatter)
        shape = replaced(anchor.type.shape, anchor.op.dim, *graph.type_of(anchor.inputs[1]).shape)
        is_pointwise = all(node.op.role is not Role.REDUCTION for node in nodes)
        return position == 2 and is_pointwise and nodes[-1].type.numel == sizes.product(shape)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.can_share_launch = fusion.overwrites and FewUpdates.suits(fusion)

    def stages(self) -> list[Stage]:
        if self.can_share_launch:
            return [FewUpdates(self.fusion).stage()]
        fusion, anchor = self.fusion, self.fusion.root
        op, graph, dtype = anchor.op, fusion.graph, anchor.type.dtype
        assert isinstance(op, Scatter)
        x, index, updates = anchor.inputs
        length, index_shape = anchor.type.shape[op.dim], graph.type_of(index).shape
        update = Counter("update", sizes.product(index_shape))
        within = unflatten(update.expr, index_shape)
        element = Access(anchor.result, counting("i", anchor.type.shape))
        source = broadcast_index(replaced(element.index, op.dim, *within), graph.type_of(updates).shape)
        # The first update of each position, and then the next of each update. A list ends in -1.
        links = Scratch(DType.int64, length + update.extent)
        head, along = Counter("head", update.extent), loops_of(element.index[op.dim : op.dim + 1])
        updated = _span(loops_of(replaced(element.index, op.dim, head.expr)))

        def clear(emitter: GpuEmitter, _: list[Pointer]) -> None:
            with emitter.code.grid_loop(emitter.integer(length)) as position:
                emitter.output[position] = -1

        def link(emitter: GpuEmitter, _: list[Pointer]) -> None:
            code, count, end = emitter.code, emitter.integer(update.extent), emitter.integer(length)
            with code.grid_loop(count) as item:
                # Going backwards leaves the lists in order, as far as the threads run in order.
                number = count - 1 - item
                position = emitter.inner({update: number}).element(Access(index, within)).cast(DType.int64)
                is_valid = (position >= 0) & (position < end)
                if not fusion.has_checked_indices:
                    emitter.fail(anchor, ~is_valid, OUT_OF_RANGE)
                with code.when(is_valid):
                    emitter.output[end + number] = code.swap(emitter.output + position, number)

        def walk(emitter: GpuEmitter, passed: list[Pointer]) -> None:
            span = _span(loops_of(element.index))
            with emitter.code.grid_loop(emitter.integer(span.items)) as item:
                at = span.at(emitter, item)
                apply(at, passed, at.element(Access(x, element.index)))

        def walk_in_place(emitter: GpuEmitter, passed: list[Pointer]) -> None:
            """Only the elements that change are visited, each for the first update in its list."""
            code, end = emitter.code, emitter.integer(length)
            with code.grid_loop(emitter.integer(updated.items)) as item:
                at = updated.at(emitter, item)
                position = at.element(Access(index, unflatten(head.expr, index_shape))).cast(DType.int64)
                is_valid = (position >= 0) & (position < end)
                with code.when(is_valid), code.when(passed[0][position].eq(at.integer(head.expr))):
                    there = at.inner(dict.fromkeys(along, position))
                    apply(there, passed, there.load(emitter.output, element))

        def apply(at: Emitter, passed: list[Pointer], old: Value) -> None:
            code, end = at.code, at.integer(length)
            value, latest = code.variable(old), code.variable(-1)
            following = code.variable(passed[0][at.integer(element.index[op.dim])])
            with code.repeat_while(lambda: following.get() >= 0):
                number = following.get()
                new = at.inner({update: number}).element(Access(updates, source))
                if op.combine == "replace":
                    value.set((number > latest.get()).where(new, value.get()))
                    latest.set(latest.get().greatest(number))
                else:
                    operands = value.get().cast(dtype.compute), new.cast(dtype.compute)
                    value.set(combiner(op.combine).element(*operands).cast(dtype))
                following.set(passed[0][end + number])
            at.store(element, value.get())

        # With an empty result no index is checked, as on the CPU.
        linked: Size = update.extent * sizes.minimum(anchor.type.numel, 1)
        return [
            Stage(blocks_for(length), clear, links),
            Stage(blocks_for(linked), link, links),
            Stage(blocks_for(updated.items), walk_in_place, reads=[links])
            if fusion.overwrites
            else Stage(blocks_for(anchor.type.numel), walk, reads=[links]),
        ]
