"""Decides which ops share a kernel.

It walks the function backwards, so on reaching an op it knows every kernel that reads it and at which
indices. The op then joins those kernels, or is stored and starts a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from devir.dialect.definition.op import OPS, Composite
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Constant, Copy, Full, Iota, Weight
from devir.dialect.ops.indexing import CheckedIndex, Gather
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Concat, Pad, Reshape, Stored, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.interface import backend_of
from devir.lowering.codegen.loop_nest import cost_of
from devir.lowering.fusion.access import Access, counters_in, counting, loops_of, reads, view_chain
from devir.lowering.fusion.fusion import carries_over

# These need no kernel.
STANDALONE = (Constant, Weight, Copy)
_FREE = (View, Pad, Full, Iota)
_BY_ELEMENT = (*_FREE, Pointwise, CheckedIndex, Gather, Concat, Stored)

# The most elements that one step of a kernel computes. It bounds the time to compile a kernel.
MAX_ACCESSES = 200
# The most work that a step may repeat to save a round trip through memory.
MAX_REPEATED_COST = 8
# An op whose every element serves so many of a large kernel's is cheaper in a kernel of its own.
BROADCAST = 256
# The most elements that an epilogue may store one by one.
MAX_SCATTERED = 1 << 14
# How far the uses of a value are followed to see whether they meet again.
MAX_BRANCH_OPS = 16
# Fewer rows than this cannot keep the threads busy, if there are more elements than the other.
FEW_ROWS, MANY_ELEMENTS = 4, 1 << 16


def is_anchor(node: Node) -> bool:
    """Whether the op, like a matmul, brings loops of its own and needs its inputs in memory."""
    return not isinstance(node.op, (*STANDALONE, *_BY_ELEMENT, Reduction))


@dataclass(eq=False)
class _Group:
    loops: list[Counter]
    members: list[Node] = field(default_factory=list)
    accesses: int = 0
    repeated_cost: int = 0
    has_anchor: bool = False
    reductions: int = 0
    rows: frozenset[Counter] = frozenset()

    @property
    def elements(self) -> int:
        return sizes.example(sizes.product(counter.extent for counter in self.loops))


@dataclass
class _Reads:
    """How a group reads a value. An access maps to whether the group's result is one to one with it."""

    accesses: dict[Access, bool] = field(default_factory=dict)
    by_anchor: bool = False


def _scatters(node: Node, group: _Group, access: Access) -> bool:
    """Whether the group turns a large tensor, which an epilogue could do only with scattered stores."""
    innermost = next((at for at in reversed(access.index) if at != 0), 0)
    is_large = sizes.example(node.type.numel) > MAX_SCATTERED
    return is_large and counters_in([innermost]).isdisjoint(group.loops[-1:])


def group_nodes(graph: Graph) -> list[list[Node]]:
    """The ops of each kernel in order, its result last. A view or fill may be in several."""
    return _Grouping(graph).run()


class _Grouping:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes()
        self.readers: dict[ir.Value, dict[_Group, _Reads]] = defaultdict(lambda: defaultdict(_Reads))
        self.stored = {
            value
            for value in (node.result for node in self.nodes)
            if any(
                OPS.get(use.owner.operation.name, Copy) is Copy or not self._is_top_level(use.owner)
                for use in value.uses
            )
        }
        self.order = {node.result: at for at, node in enumerate(self.nodes)}
        self.epilogues = self._find_epilogues()
        # Of each op with those before it that only it uses. A costly chain is cut after its end, not inside.
        self.chain_costs: dict[ir.Value, int] = {}
        for node in self.nodes:
            by_element = isinstance(node.op, Pointwise)
            before = (self.chain_costs.get(value, 0) for value in self._own_inputs(node) if by_element)
            self.chain_costs[node.result] = cost_of(node.op) + sum(before)

    def _own_inputs(self, node: Node) -> set[ir.Value]:
        """Those that no other op uses, and whose elements go one to one into the result."""
        single = (value for value in node.inputs if all(use.owner == node.operation for use in value.uses))
        return {value for value in single if carries_over(self.graph, node, value)}

    def _is_top_level(self, operation: ir.OpView) -> bool:
        return operation.operation.parent == self.graph.function.operation

    def _find_epilogues(self) -> set[ir.Value]:
        """The values that an anchor's kernel could compute at no extra cost in memory traffic."""
        found: set[ir.Value] = set()
        for node in self.nodes:
            if is_anchor(node) and backend_of(node).takes_epilogue(node):
                found.add(node.result)
            if node.result in found and (meeting := self._meeting(node)):
                found.add(meeting.result)
        return found

    def _meeting(self, start: Node) -> Node | None:
        """The op in which all uses of a result end up, element by element, as in `x * sigmoid(x)`."""
        waiting: dict[int, Node] = {}
        node = start
        for _ in range(MAX_BRANCH_OPS):
            for use in node.result.uses:
                user = self.graph.node(use.owner.results[0]) if use.owner.results else None
                if (
                    user is None
                    or user.result not in self.order
                    or not carries_over(self.graph, user, node.result)
                ):
                    return None
                waiting[self.order[user.result]] = user
            if len(waiting) <= 1:
                return next(iter(waiting.values()), None)
            node = waiting.pop(min(waiting))
        return None

    def run(self) -> list[list[Node]]:
        groups = []
        for node in reversed(self.nodes):
            readers = self.readers.pop(node.result, {})
            if isinstance(node.op, STANDALONE):
                continue
            self._check_ready(node)
            joined = self._groups_to_join(node, readers)
            for group in joined:
                self._join(node, group, readers[group])
            if node.result in self.stored or len(joined) < len(readers):
                index = counting("i", node.type.shape)
                groups.append(_Group(loops_of(index)))
                self._join(node, groups[-1], _Reads({Access(node.result, index): True}))
        return [group.members[::-1] for group in reversed(groups)]

    def _check_ready(self, node: Node) -> None:
        backend = backend_of(node)
        if isinstance(node.op, Composite) and not backend.keeps(self.graph, node):
            raise CompileError.at(
                node.location, f"'{node.op.full_name}' op has no kernel; run --decompose first"
            )
        for value in node.inputs:
            if self.graph.is_scalar(value) and not isinstance(node.op, Full):
                remedy = "run --replace-mul-tensor-with-mul-and-full first"
            elif not self.graph.is_scalar(value) and self.graph.type_of(value).device != node.type.device:
                remedy = "run --insert-device-copies first"
            else:
                continue
            raise CompileError.at(
                node.location, f"'{node.op.full_name}' op cannot read one of its inputs; {remedy}"
            )

    def _groups_to_join(self, node: Node, readers: dict[_Group, _Reads]) -> list[_Group]:
        in_place = isinstance(node.op, View | Pad if backend_of(node).reads_padding else View)
        must = [group for group, how in readers.items() if how.by_anchor and in_place]
        if node.result in self.stored or isinstance(node.op, Stored):
            return must
        able = [
            g
            for g, how in readers.items()
            if not how.by_anchor and g.accesses + len(how.accesses) <= MAX_ACCESSES
            if not self._tangles(node, how)
        ]
        if isinstance(node.op, _FREE):
            return must + able if len(must) + len(able) == len(readers) else must
        return able if len(readers) == len(able) == 1 and self._suits(node, able[0], readers[able[0]]) else []

    def _tangles(self, node: Node, how: _Reads) -> bool:
        accesses = how.accesses if isinstance(node.op, Reshape) else ()
        return any(read.is_tangled for access in accesses for read in reads(self.graph, node, access))

    def _is_read_in_place(self, anchor: Node, position: int) -> bool:
        value = anchor.inputs[position]
        whole = Access(value, counting("i", self.graph.type_of(value).shape))
        if any(access.is_tangled for access in view_chain(self.graph, whole, padded=True)):
            return False
        return backend_of(anchor).reads_in_place(self.graph, anchor, position)

    def _suits(self, node: Node, group: _Group, how: _Reads) -> bool:
        could_be_epilogue = list(how.accesses.values()) == [True] and not (
            group.has_anchor or group.reductions or _scatters(node, group, next(iter(how.accesses)))
        )
        if is_anchor(node):
            return could_be_epilogue and backend_of(node).takes_epilogue(node)
        if isinstance(node.op, Reduction):
            return self._suits_reduction(node, group, list(how.accesses))
        if node.result in self.epilogues and not could_be_epilogue:
            return False
        # Each sweep over a row may compute an element anew, which is cheaper than storing it.
        repeats = sum(self._repeats(node, group, access) for access in how.accesses)
        repeats = max(repeats, len(how.accesses) - 1 - group.reductions)
        if repeats and group.elements >= max(MANY_ELEMENTS, BROADCAST * sizes.example(node.type.numel)):
            return False
        if group.repeated_cost + repeats * self.chain_costs[node.result] > MAX_REPEATED_COST:
            return False
        group.repeated_cost += repeats * cost_of(node.op)
        return True

    def _repeats(self, node: Node, group: _Group, access: Access) -> bool:
        """Whether the kernel would compute more elements than the op has."""
        used = access.counters()
        # What does not change in the innermost loops is computed outside them.
        depth = max((at + 1 for at, counter in enumerate(group.loops) if counter in used), default=0)
        loops = used | (group.rows if used - set(group.loops) else set(group.loops[:depth]))
        computed = sizes.example(sizes.product(counter.extent for counter in loops))
        # A guard hides the rest of a concat or a pad, but not the overlap of padded windows.
        is_part = bool(access.guards) and used <= set(group.loops) and not access.looks_up
        return not is_part and computed > sizes.example(node.type.numel)

    def _suits_reduction(self, node: Node, group: _Group, accesses: list[Access]) -> bool:
        if group.has_anchor or len(accesses) != 1 or accesses[0].guards:
            return False
        rows = accesses[0].counters()
        if accesses[0].looks_up or not rows <= set(group.loops) or (group.reductions and rows != group.rows):
            return False
        count = sizes.example(sizes.product(counter.extent for counter in rows))
        is_spread = count >= FEW_ROWS or group.elements <= MANY_ELEMENTS
        return count <= sizes.example(node.type.numel) and is_spread

    def _join(self, node: Node, group: _Group, how: _Reads) -> None:
        group.members.append(node)
        group.accesses += len(how.accesses)
        if is_anchor(node):
            group.has_anchor = True
            for position, value in enumerate(node.inputs):
                if self._is_read_in_place(node, position):
                    self.readers[value][group].by_anchor = True
                else:
                    self.stored.add(value)
            return
        if how.by_anchor:
            self.readers[node.inputs[0]][group].by_anchor = True
        if isinstance(node.op, Reduction):
            group.reductions += 1
            group.rows = next(iter(how.accesses)).counters()
        for access, one_to_one in how.accesses.items():
            for read in reads(self.graph, node, access):
                found = self.readers[read.value][group].accesses
                found[read] = found.get(read, False) or (
                    one_to_one and carries_over(self.graph, node, read.value)
                )
