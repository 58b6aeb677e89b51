"""A scatter in one launch, for a few updates that replace parts of a tensor in place, as in a cache.

A team writes one update. It first reads all the indices, to see that none is out of range and that no later
update has its position.
"""

from __future__ import annotations

import operator

from devir.dialect.definition.access import Access, broadcast_index, counting, loops_of, unflatten
from devir.dialect.definition.op import replaced
from devir.dialect.ops.indexing import OUT_OF_RANGE, Scatter
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS
from devir.lowering.backends.cuda.kernel import Stage, blocks_for
from devir.lowering.backends.cuda.kernels.team import Team, team_size
from devir.lowering.codegen.emitter import Emitter, coordinates
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# The reads of the indices grow with the square of the number of updates.
# A symbolic number may be larger, as a long prompt is, whose attention then takes far longer still.
MAX_UPDATES, MAX_SYMBOLIC_UPDATES = 1 << 13, 1 << 17
# A larger update would leave too much to its one block.
MAX_ELEMENTS = 64 * THREADS

_IS_REPLACED, _IS_INVALID = 1, 2


class FewUpdates:
    @staticmethod
    def suits(fusion: Fusion) -> bool:
        scatter = FewUpdates(fusion)
        count = scatter.update.extent
        are_few = sizes.example(count) <= MAX_UPDATES and sizes.at_most(count, MAX_SYMBOLIC_UPDATES)
        return are_few and sizes.example(scatter.elements) <= MAX_ELEMENTS and scatter.op.combine == "replace"

    def __init__(self, fusion: Fusion) -> None:
        graph, anchor = fusion.graph, fusion.root
        assert isinstance(anchor.op, Scatter)
        self.anchor, self.op, (_, index, updates) = anchor, anchor.op, anchor.inputs
        shape, dim = anchor.type.shape, anchor.op.dim
        self.update = Counter("update", graph.type_of(index).numel)
        self.position = Counter("position", shape[dim])
        within, others = (
            unflatten(self.update.expr, graph.type_of(index).shape),
            counting("i", replaced(shape, dim, 1)),
        )
        self.index = Access(index, within)
        self.source = Access(
            updates, broadcast_index(replaced(others, dim, *within), graph.type_of(updates).shape)
        )
        self.target = Access(anchor.result, replaced(others, dim, self.position.expr))
        self.counters = loops_of(others)
        self.elements = sizes.product(counter.extent for counter in self.counters)
        self.team_size = team_size(self.update.extent, self.elements + self.update.extent, spread=False)

    def stage(self) -> Stage:
        # With an empty result no index is checked, as on the CPU.
        updates = self.update.extent * sizes.minimum(self.anchor.type.numel, 1)
        return Stage(blocks_for(updates * self.team_size), self._emit)

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code, team = emitter.code, Team(emitter, self.team_size, spread=False)
        with team.rows(emitter.integer(self.update.extent)) as (number, _part, exists):
            position = self._position(emitter, number)
            obstacles = self._obstacles(emitter, team, number, position)
            if not emitter.fusion.has_checked_indices:
                emitter.fail(self.anchor, obstacles >= _IS_INVALID, OUT_OF_RANGE)
            count = (exists & obstacles.eq(0)).where(emitter.integer(self.elements), 0)
            with code.loop(team.member, count, team.size) as item:
                place = coordinates(emitter, item, [counter.extent for counter in self.counters])
                at = emitter.inner(
                    {
                        self.update: number,
                        self.position: position,
                        **dict(zip(self.counters, place, strict=True)),
                    }
                )
                at.store(self.target, at.element(self.source))

    def _position(self, emitter: Emitter, number: Value) -> Value:
        return emitter.inner({self.update: number}).element(self.index).cast(DType.int64)

    def _obstacles(self, emitter: GpuEmitter, team: Team, number: Value, position: Value) -> Value:
        code = emitter.code
        none = code.constant(0, DType.int32)
        found = code.variable(none)
        with code.loop(team.member, emitter.integer(self.update.extent), team.size) as other:
            its = self._position(emitter, other)
            is_valid = (its >= 0) & (its < emitter.integer(self.position.extent))
            is_later = ((other > number) & its.eq(position)).where(_IS_REPLACED, none)
            found.set(found.get() | is_valid.where(is_later, _IS_INVALID))
        return team.reduce(found.get(), operator.or_)
