"""Decides which ops share a kernel, by what that gains. `legality.py` says which ones can.

It walks the function backwards, so on reaching an op it knows every kernel that reads it and at which
indices. The op then joins those kernels, becomes a further result of the first, or starts one of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from devir.dialect.definition.access import Access, counters_in
from devir.dialect.definition.op import Role
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Stored
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.fusion.dominators import PostDominators
from devir.lowering.fusion.legality import Group, KernelOf

# The most elements that one step of a kernel computes. It bounds the time to compile a kernel.
MAX_ACCESSES = 200
# The most work that a step may repeat to save a round trip through memory.
MAX_REPEATED_COST = 8
# An op whose every element serves so many of a large kernel's is cheaper in a kernel of its own.
BROADCAST = 256
# The most elements that an epilogue may store one by one.
MAX_SCATTERED = 1 << 14
# Fewer rows than this cannot keep the threads busy, if there are more elements than the other.
FEW_ROWS, MANY_ELEMENTS = 4, 1 << 16


def group_nodes(graph: Graph, kernel_of: KernelOf) -> Sequence[Group]:
    """The kernels, in order. A view or fill may be in several."""
    return _Grouping(graph, kernel_of).run()


def _points(counters: Iterable[Counter]) -> int:
    return sizes.example(sizes.product(counter.extent for counter in counters))


class _CostedGroup(Group):
    accesses = 0
    repeated_cost = 0

    def add(self, node: Node) -> None:
        self.accesses += len(self.reads[node.result].accesses)
        super().add(node)

    def admits(self, node: Node) -> bool:
        """Whether `node` can join without making the kernel too large."""
        how = self.reads[node.result]
        fits = not how.by_anchor and self.accesses + len(how.accesses) <= MAX_ACCESSES
        return fits and self.obstacle(node) is None

    def is_good_epilogue_of(self, node: Node, anchor: Node) -> bool:
        """One that transposes a large tensor is not, since its stores would be scattered."""
        if not self.is_epilogue_of(node):
            return self.is_gate_of(node, anchor)
        (access,) = self.reads[node.result].accesses
        innermost = next((at for at in reversed(access.index) if at != 0), 0)
        is_large = sizes.example(node.type.numel) > MAX_SCATTERED
        return not (is_large and counters_in([innermost]).isdisjoint(self.loops[-1:]))

    def repeats(self, node: Node) -> int:
        """How often the kernel would compute the elements of a pointwise op needlessly."""
        accesses = self.reads[node.result].accesses
        # Each loop over a row may compute an element anew, which is cheaper than storing it.
        return max(sum(self._overlaps(node, each) for each in accesses), len(accesses) - 1 - self.reductions)

    def _overlaps(self, node: Node, access: Access) -> bool:
        """Whether the kernel would compute more elements than the op has."""
        used = access.counters()
        # What does not change in the innermost loops is computed outside them.
        depth = max((at + 1 for at, counter in enumerate(self.loops) if counter in used), default=0)
        computed = _points(used | (self.rows if used - set(self.loops) else set(self.loops[:depth])))
        # A guard hides the rest of a concat or a pad, but not the overlap of padded windows.
        is_part = bool(access.guards) and used <= set(self.loops) and not access.looks_up
        return not is_part and computed > sizes.example(node.type.numel)


class _Grouping:
    def __init__(self, graph: Graph, kernel_of: KernelOf) -> None:
        self.graph, self.kernel_of = graph, kernel_of
        self.dominators = dominators = PostDominators(graph)
        self.nodes, self.order, self.users = dominators.nodes, dominators.order, dominators.users
        self.readers: dict[ir.Value, dict[_CostedGroup, None]] = defaultdict(dict)
        # The values that an anchor's kernel could compute with no further memory traffic, and that anchor.
        self.epilogues: dict[ir.Value, Node] = {}
        # Those that would share a kernel with a reduction before them, as the result of a norm does.
        self.after_reduction: set[ir.Value] = set()
        # Of each op with those before it that only it uses. A costly chain is cut after its end, not inside.
        self.chain_costs: dict[ir.Value, int] = {}
        for node in self.nodes:
            self._look_back(node)

    def _look_back(self, node: Node) -> None:
        role, own = node.op.role, {value for value in node.inputs if len(self.users.get(value, ())) == 1}
        chained = (
            value for value in own if isinstance(node.op, Pointwise) and self.graph.is_one_to_one(node, value)
        )
        self.chain_costs[node.result] = node.op.cost + sum(self.chain_costs[value] for value in chained)
        if role is Role.REDUCTION or (role is not Role.ANCHOR and not own.isdisjoint(self.after_reduction)):
            self.after_reduction.add(node.result)
        if role is Role.ANCHOR and self.kernel_of(self.graph, node).takes_epilogue:
            self.epilogues[node.result] = node
        if node.result in self.epilogues and (end := self.dominators.of(node)):
            self.epilogues[end.result] = self.epilogues[node.result]

    def _position(self, operation: ir.Operation) -> int:
        while operation not in self.order:
            operation = operation.parent
        return self.order[operation]

    def run(self) -> Sequence[Group]:
        groups: list[_CostedGroup] = []
        sole_readers: dict[Group, Group] = {}
        for node in reversed(self.nodes):
            readers = list(self.readers.pop(node.result, ()))
            outside = [
                self._position(user) for user in self.users[node.result] if not self.dominators.node_of(user)
            ]
            is_stored = bool(outside) or any(group.reads[node.result].needs_buffer for group in readers)
            if node.op.role is Role.INDEXING or self._widens_constant(node):
                joined = self._groups_for_view(node, readers, is_stored)
                is_stored |= len(joined) < len(readers)
            else:
                joined = self._join_first_reader(node, readers, min(outside, default=math.inf))
                is_stored = not joined
            for group in joined:
                group.add(node)
            if is_stored:
                groups.append(_CostedGroup(self.graph, node, self.kernel_of))
                if len(readers) == 1 and not outside and not joined:
                    sole_readers[groups[-1]] = readers[0]
                joined.append(groups[-1])
            for value in node.inputs:
                self.readers[value].update((group, None) for group in joined if value in group.reads)
        return [
            group for group in reversed(groups) if not self._become_prologue(group, sole_readers.get(group))
        ]

    def _become_prologue(self, group: Group, reader: Group | None) -> bool:
        """Moves the ops of a whole kernel into that of the one anchor that reads it, if that takes them."""
        if reader is None or len(group.results) > 1 or not reader.takes_prologue(group.members[::-1]):
            return False
        members = {*reader.members, *group.members}
        reader.members = sorted(members, key=lambda node: -self.order[node.operation])
        return True

    def _widens(self, node: Node) -> bool:
        return (
            isinstance(node.op, Cast)
            and self.graph.type_of(node.inputs[0]).dtype.itemsize < node.type.dtype.itemsize
        )

    def _widens_constant(self, node: Node) -> bool:
        """Every kernel does that for itself, as it reads."""
        source = self.graph.node(node.inputs[0]) if self._widens(node) else None
        return source is not None and isinstance(source.op, Weight)

    def _groups_for_view(
        self, node: Node, readers: list[_CostedGroup], is_stored: bool
    ) -> list[_CostedGroup]:
        """An anchor always reads through it. The other kernels do if that saves storing it."""
        anchors = [each for each in readers if each.reads[node.result].by_anchor and not each.obstacle(node)]
        is_saved = not is_stored and all(each in anchors or each.admits(node) for each in readers)
        return readers if is_saved else anchors

    def _join_first_reader(
        self, node: Node, readers: list[_CostedGroup], needed_at: float
    ) -> list[_CostedGroup]:
        """That kernel also stores `node` if others read it. Ops outside kernels do from `needed_at` on."""
        starts = {group: self.order[group.members[0].operation] for group in readers}
        group = min(starts, key=starts.__getitem__, default=None)
        if (
            group is None
            or needed_at < starts[group]
            or isinstance(node.op, Stored)
            or not group.admits(node)
        ):
            return []
        is_shared = len(readers) > 1 or needed_at < math.inf
        if (is_shared and not self._gains_as_result(node, group)) or (
            cost := self._price(node, group)
        ) is None:
            return []
        group.repeated_cost += cost
        group.results += [node] * is_shared
        return [group]

    def _gains_as_result(self, node: Node, group: Group) -> bool:
        """It saves a launch and a read, unless its stores are scattered or it is cut off from a reduction."""
        offsets = {access.offset(self.graph) for access in group.stores_of(node)}
        return offsets == {group.root.offset(self.graph)} and node.result not in self.after_reduction

    def _price(self, node: Node, group: _CostedGroup) -> int | None:
        """The work that the kernel would repeat in each step if `node` joined. None if that does not pay."""
        elements, points = sizes.example(node.type.numel), _points(group.loops)
        if node.op.role is Role.REDUCTION:
            (access,) = group.reads[node.result].accesses
            rows = _points(access.counters())
            return 0 if rows <= elements and (rows >= FEW_ROWS or points <= MANY_ELEMENTS) else None
        # An epilogue that ends in widening would only have more to store.
        anchor = None if self._widens(node) else self.epilogues.get(node.result)
        if anchor and not group.is_good_epilogue_of(node, anchor):
            return None
        repeats = 0 if node.op.role is Role.ANCHOR else group.repeats(node)
        if repeats and points >= max(MANY_ELEMENTS, BROADCAST * elements):
            return None
        if group.repeated_cost + repeats * self.chain_costs[node.result] > MAX_REPEATED_COST:
            return None
        return repeats * node.op.cost
