"""The loops that a fusion of pointwise ops, views and reductions needs, whatever the device.

The outer loops run over independent rows. Within a row each reduction has a nest of inner loops, and a
last nest writes the row's results. Softmax and the norms are of this shape, and so need no kernels of
their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from devir.dialect.definition.access import Access, counters_in, counting, loops_of, stride_of
from devir.dialect.graph import Node
from devir.dialect.ops.reductions import Reduction
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size

if TYPE_CHECKING:
    from devir.lowering.fusion.fusion import Fusion


@dataclass(frozen=True)
class Loop:
    """A loop of `counter`. It may stand for several merged ones, whose `absorbed` counters then stay 0."""

    counter: Counter
    extent: Size
    absorbed: tuple[Counter, ...] = ()


@dataclass(frozen=True)
class InnerNest:
    """Computes `element` at each point of `loops`, for the reduction `result` or else for the output."""

    element: Access
    loops: list[Loop]
    needs: list[Access]
    result: Access | None


class LoopNest:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion, self.graph = fusion, fusion.graph
        self.root = self._root_access()
        self.order = list(fusion.walk(self.root))
        self.loads, self.stores = list(filter(self.is_load, self.order)), fusion.stores(self.root)
        reductions = [access for access in self.order if self.reduction(access)]
        self.row_counters = reductions[0].counters() if reductions else self.root.counters()
        # What is the same throughout a row, each after what it needs.
        self.per_row = [access for access in self.order if access.counters() <= self.row_counters]
        # The offsets in memory, and every other expression that a kernel evaluates.
        self.offsets = [access.offset(self.graph) for access in (*self.loads, *self.stores)]
        self.expressions = self.offsets + [
            size for access in self.order for size in self._other_sizes(access)
        ]
        counters = loops_of(self.root.index)
        self.outer = self._merged([counter for counter in counters if counter in self.row_counters])
        self.inner_nests: dict[Access | None, InnerNest] = {}
        for access in reductions:
            node = self.reduction(access)
            assert node is not None and isinstance(node.op, Reduction)
            (element,) = self.graph.reads(node, access)
            self._add_inner(
                element, loops_of(node.op.reduced_index(self.graph.type_of(element.value))), access
            )
        self._add_inner(
            self.root, [counter for counter in counters if counter not in self.row_counters], None
        )

    def reduction(self, access: Access) -> Node | None:
        node = self.fusion.member(access.value)
        return node if node and isinstance(node.op, Reduction) else None

    def is_load(self, access: Access) -> bool:
        return self.fusion.member(access.value) is None and not access.is_void

    def cost(self, accesses: Sequence[Access]) -> int:
        """Roughly, in instructions."""
        nodes = (self.fusion.member(access.value) for access in accesses)
        return 1 + sum(node.op.cost if node else 1 for node in nodes)

    def _root_access(self) -> Access:
        """Dimensions within a row take the reductions' counters, so that inner nests can share work."""
        root = self.fusion.root
        plain = Access(root.result, counting("i", root.type.shape))
        first = next(filter(self.reduction, self.fusion.walk(plain)), None)
        if first is None:
            return plain
        rows = first.counters()
        within = [not counters_in([at]) <= rows for at in plain.index]
        shared = iter(
            counting("r", tuple(size for size, on in zip(root.type.shape, within, strict=True) if on))
        )
        return Access(
            root.result, tuple(next(shared) if on else at for at, on in zip(plain.index, within, strict=True))
        )

    def _other_sizes(self, access: Access) -> list[Size]:
        node = self.fusion.member(access.value)
        return [*access.guards, *(node.op.coordinates_used(access.index) if node else ())]

    def _add_inner(self, element: Access, counters: list[Counter], result: Access | None) -> None:
        per_row = set(self.per_row)
        needs = [
            access for access in self.fusion.walk(element, per_row.__contains__) if access not in per_row
        ]
        self.inner_nests[result] = InnerNest(element, self._merged(counters), needs, result)

    def _merged(self, counters: list[Counter]) -> list[Loop]:
        loops: list[Loop] = []
        for counter in counters:
            if loops and self._continues(loops[-1].counter, counter):
                last = loops.pop()
                loops.append(Loop(counter, last.extent * counter.extent, (*last.absorbed, last.counter)))
            else:
                loops.append(Loop(counter, counter.extent))
        return loops

    def _continues(self, outer: Counter, inner: Counter) -> bool:
        """Whether running `inner` past its end is the same as a step of `outer`."""
        for size in self.expressions:
            step = sizes.coefficient(size, inner)
            if step is None or sizes.coefficient(size, outer) != step * inner.extent:
                return False
        return True

    def scattered(self, counter: Counter) -> int:
        """How many loads and stores are neither consecutive nor fixed along `counter`."""
        return sum(stride_of(offset, counter) not in (0, 1) for offset in self.offsets)
