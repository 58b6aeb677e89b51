"""Which ops one kernel can compute together. `--fuse` and the check of a written fusion both go by this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from devir.dialect.definition.access import Access, counting, flatten, loops_of
from devir.dialect.definition.op import Role
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.views import Pad, Reshape, View
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.fusion.fusion import Fusion

if TYPE_CHECKING:
    from devir.lowering.backends.kernel import Kernel

KernelOf = Callable[[Graph, Node], "type[Kernel]"]


@dataclass
class Reads:
    """How a group reads a value. An access maps to whether the group's root is one to one with it."""

    accesses: dict[Access, bool] = field(default_factory=dict)
    by_anchor: bool = False
    # Whether the anchor can read it only from a buffer of its own.
    needs_buffer: bool = False


class Group:
    """The ops of one kernel. It grows backwards from its root, so each op comes after all that read it."""

    def __init__(self, graph: Graph, root: Node, kernel_of: KernelOf) -> None:
        self.graph, self.kernel_of = graph, kernel_of
        self.root = Access(root.result, counting("i", root.type.shape))
        self.loops = loops_of(self.root.index)
        self.members: list[Node] = []
        self.results = [root]
        self.reads: dict[ir.Value, Reads] = defaultdict(Reads, {root.result: Reads({self.root: True})})
        self.anchor: Node | None = None
        self.reductions = 0
        # The counters that the reductions do not run over.
        self.rows: frozenset[Counter] = frozenset()
        self.add(root)

    def obstacle(self, node: Node) -> str | None:
        """What `node` cannot share the kernel with, if anything."""
        how, role = self.reads[node.result], node.op.role
        if self.anchor and (how.by_anchor or role in (Role.ANCHOR, Role.REDUCTION)):
            views = View | Pad if self.kernel_of(self.graph, self.anchor).reads_padding else View
            is_in_place = isinstance(node.op, views) and not how.needs_buffer
            return None if is_in_place else f"the '{self.anchor.op.full_name}' after it"
        if role is Role.ANCHOR:
            is_epilogue = self.is_epilogue_of(node) and self.kernel_of(self.graph, node).takes_epilogue
            fits = is_epilogue or self.is_gate_of(node, node)
            return None if fits else "the ops after it"
        if role is Role.REDUCTION:
            return None if self._has_rows(list(how.accesses)) else "ops that go over other rows"
        reshaped = how.accesses if isinstance(node.op, Reshape) else ()
        if any(read.may_overflow for access in reshaped for read in self.graph.reads(node, access)):
            return "so many reshapes after it, whose indices could overflow"
        return None

    def is_epilogue_of(self, node: Node) -> bool:
        """Whether each element of `node` gives one of the root, with no other loops between."""
        return list(self.reads[node.result].accesses.values()) == [True] and not (
            self.anchor or self.reductions
        )

    def is_gate_of(self, node: Node, anchor: Node) -> bool:
        """Whether the root combines the halves of the rows of `node`, in a way that `anchor`'s kernel can."""
        graph, accesses, shape = self.graph, self.reads[node.result].accesses, self.results[0].type.shape
        if self.anchor or self.reductions or not shape or any(access.guards for access in accesses):
            return False
        if (node.type.shape[-1:], node.type.numel) != ((2 * shape[-1],), 2 * self.results[0].type.numel):
            return False
        first = flatten(self.root.index, (*shape[:-1], 2 * shape[-1]))
        offsets = {access.offset(graph) for access in accesses}
        are_halves = len(accesses) == 2 and offsets == {first, first + shape[-1]}
        return are_halves and self.kernel_of(graph, anchor).takes_gate(graph, anchor)

    def takes_prologue(self, nodes: Sequence[Node]) -> bool:
        """Whether the anchor can compute `nodes` itself, whose last is behind just one of its inputs."""
        graph, anchor, how = self.graph, self.anchor, self.reads[nodes[-1].result]
        if anchor is None or how.accesses or how.needs_buffer:
            return False
        # A kernel that can fail has to run before any state is written.
        if any(node.op.role is Role.ANCHOR or node.op.can_fail(node.type) for node in nodes):
            return False
        positions = [
            position
            for position, value in enumerate(anchor.inputs)
            if any(access.value == nodes[-1].result for access in self._view_chain(value))
        ]
        kernel = self.kernel_of(graph, anchor)
        return len(positions) == 1 and kernel.takes_prologue(graph, anchor, positions[0], nodes)

    def _has_rows(self, accesses: list[Access]) -> bool:
        if len(accesses) != 1 or accesses[0].guards or accesses[0].looks_up:
            return False
        rows = accesses[0].counters()
        return rows <= set(self.loops) and (not self.reductions or rows == self.rows)

    def stores_of(self, node: Node) -> list[Access]:
        """The accesses at which the kernel could store `node` too, since they meet each element once."""
        # MLIR gives all the results after the first one type.
        if any(other.result.type != node.result.type for other in self.results[1:]):
            return []
        return [access for access, is_one_to_one in self.reads[node.result].accesses.items() if is_one_to_one]

    def add(self, node: Node) -> None:
        self.members.append(node)
        graph, how = self.graph, self.reads[node.result]
        if node.op.role is Role.ANCHOR:
            self.anchor = node
            for position, value in enumerate(node.inputs):
                self.reads[value].by_anchor = True
                self.reads[value].needs_buffer |= not self._reads_in_place(node, position)
            return
        if how.by_anchor:
            self.reads[node.inputs[0]].by_anchor = True
        if node.op.role is Role.REDUCTION:
            self.reductions += 1
            self.rows = next(iter(how.accesses)).counters()
        for access, is_one_to_one in how.accesses.items():
            for read in graph.reads(node, access):
                found = self.reads[read.value].accesses
                found[read] = found.get(read, False) or (
                    is_one_to_one and graph.is_one_to_one(node, read.value)
                )

    def _reads_in_place(self, anchor: Node, position: int) -> bool:
        if any(access.may_overflow for access in self._view_chain(anchor.inputs[position])):
            return False
        return self.kernel_of(self.graph, anchor).reads_in_place(self.graph, anchor, position)

    def _view_chain(self, value: ir.Value) -> Iterator[Access]:
        whole = Access(value, counting("i", self.graph.type_of(value).shape))
        return self.graph.view_chain(whole, padded=True)


def verify_fusion(fusion: Fusion, kernel: type[Kernel]) -> None:
    """Refuses a `devir.fused`, written by hand, that `kernel` could not compute."""
    positions = range(len(fusion.anchor.inputs)) if fusion.anchor else ()
    prologues = [node for node in map(fusion.prologue, positions) if node]
    group = Group(fusion.graph, fusion.root, lambda *_: kernel)
    for node in reversed(
        fusion.part(fusion.results, prologues).nodes[:-1] if prologues else fusion.nodes[:-1]
    ):
        obstacle = group.obstacle(node)
        if obstacle is None and node in fusion.results and not group.stores_of(node):
            obstacle = "a first result that is not one to one with it"
        if obstacle:
            raise _cannot_share(node, obstacle)
        group.add(node)
    for node in prologues:
        prologue = fusion.part([node])
        if not group.takes_prologue(prologue.nodes) or not set(prologue.nodes).isdisjoint(fusion.results):
            raise _cannot_share(node, f"the '{group.anchor and group.anchor.op.full_name}' after it")
        verify_fusion(prologue, kernel)


def _cannot_share(node: Node, obstacle: str) -> CompileError:
    remedy = "give it a fusion of its own, or run --unfuse and --fuse"
    problem = f"'{node.op.full_name}' op cannot share a kernel with {obstacle}; {remedy}"
    return CompileError.at(node.location, problem)
