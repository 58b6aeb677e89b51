"""A `devir.fused` op, as the code generators see it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devir.dialect.definition.access import Access, Index, flatten, unflatten
from devir.dialect.definition.codec import CODECS, read_attribute
from devir.dialect.definition.op import OPS, Role, fields_of
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Copy
from devir.dialect.ops.indexing import CheckedIndex, Scatter
from devir.dialect.ops.structure import SCHEDULE, Fused
from devir.dialect.ops.views import Pad, Stored, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Symbol
from devir.lowering.fusion.loop_nest import LoopNest
from devir.lowering.placement.copies.attributes import BY_VALUE
from devir.runtime.device import CPU


class Fusion:
    """The kernel's parameters are its `results`, `buffers`, `symbols` and `scalars`, in that order."""

    def __init__(self, graph: Graph, fused: ir.Operation) -> None:
        self.graph = graph
        self.fused = fused
        *body, terminator = block = list(fused.regions[0].blocks[0])
        for operation in body:
            if OPS.get(operation.operation.name, Copy).role is Role.BUFFER:
                raise CompileError.at(
                    operation.location, f"'{operation.operation.name}' op cannot be in a kernel"
                )
        self.schedule: Mapping[str, bool | int | str] = (
            read_attribute(fused, SCHEDULE, "Options") if SCHEDULE in fused.attributes else {}
        )
        # Whether the root is a scatter whose result takes the place of its first input.
        self.overwrites = False
        self._hold(graph.nodes(block), terminator.operands)

    def _hold(self, nodes: list[Node], results: Iterable[ir.Value]) -> None:
        graph, self.nodes, self.root = self.graph, nodes, nodes[-1]
        self.anchor = next((node for node in reversed(nodes) if node.op.role is Role.ANCHOR), None)
        self._members = {node.result: node for node in nodes}
        self.results = [self._members[value] for value in results]
        outside = dict.fromkeys(v for node in self.nodes for v in node.inputs if v not in self._members)
        self.buffers = [
            value for value in outside if not graph.is_scalar(value) and not by_value(graph, value)
        ]
        given = [value for value in outside if value not in self.buffers and graph.constant(value) is None]
        passed = [value for value in given if not isinstance(value.type, ir.IndexType)]
        self.scalars = sorted(passed, key=lambda value: graph.type_of(value).dtype.is_float)
        found = [graph.size_of(value) for value in given if value not in self.scalars]
        found += [size for value in (*self.buffers, *self._members) for size in graph.type_of(value).shape]
        found += [getattr(n.op, f.name) for n in self.nodes for f in fields_of(n.op) if f.type == "Size"]
        leaves = {leaf for size in found for leaf in sizes.leaves(size) if isinstance(leaf, Symbol)}
        self.symbols = sorted(leaves, key=lambda symbol: symbol.name)

    def part(self, results: Sequence[Node], given: Collection[Node] = ()) -> Fusion:
        """The ops that `results` need, if the results of those that are `given` are in buffers."""
        needed, nodes = {node.result for node in results}, []
        for node in reversed(self.nodes):
            if node.result in needed and node not in given:
                needed.update(node.inputs)
                nodes.append(node)
        part = Fusion(self.graph, self.fused)
        part._hold(nodes[::-1], (node.result for node in results))
        return part

    @staticmethod
    def union(fusions: Sequence[Fusion]) -> Fusion:
        """Of fusions that do not read each other's results."""
        whole = Fusion(fusions[0].graph, fusions[0].fused)
        whole._hold(
            [node for each in fusions for node in each.nodes],
            (node.result for each in fusions for node in each.results),
        )
        whole.buffers = list(dict.fromkeys(buffer for each in fusions for buffer in each.buffers))
        return whole

    def prologue(self, position: int) -> Node | None:
        """The last of the ops that compute an input of the anchor, unless that is a view of a buffer."""
        assert self.anchor is not None
        node = self.member(self.anchor.inputs[position])
        while node and isinstance(node.op, View | Pad):
            node = self.member(node.inputs[0])
        return node

    @property
    def has_gate(self) -> bool:
        """Whether each element of the root needs one from each half of the anchor's last dimension."""
        return self.anchor is not None and self.anchor.type.numel == 2 * self.root.type.numel

    @property
    def has_checked_indices(self) -> bool:
        """Whether it is a scatter whose indices an earlier kernel has refused, if any is out of range."""
        if not isinstance(self.root.op, Scatter):
            return False
        value = self.root.inputs[1]
        while isinstance(value, ir.OpResult):
            node = self.graph.node(value)
            if value.owner.name == Fused.name:
                *_, terminator = value.owner.regions[0].blocks[0]
                value = terminator.operands[value.result_number]
            elif node and isinstance(node.op, View | Stored):
                value = node.inputs[0]
            else:
                length = self.root.type.shape[self.root.op.dim]
                return node is not None and isinstance(node.op, CheckedIndex) and node.op.size == length
        return False

    def write_schedule(self, settings: Mapping[str, bool | int | str]) -> None:
        self.schedule, self.fused.attributes[SCHEDULE] = settings, CODECS["Options"].write(settings)

    @functools.cached_property
    def nest(self) -> LoopNest:
        """Its loops, if it has no anchor."""
        return LoopNest(self)

    def overwrite(self, buffer: ir.Value) -> None:
        """Let the scatter's result take the place of `buffer`, which the kernel then reads as its output."""
        self.overwrites = True
        self.buffers.remove(buffer)

    def member(self, value: ir.Value) -> Node | None:
        return self._members.get(value)

    def key(self) -> Hashable:
        """Equal for fusions that compile to the same kernel."""
        graph = self.graph
        numbers = {value: at for at, value in enumerate((*self.buffers, *self.scalars, *self._members))}

        def source(value: ir.Value) -> Any:
            if value in numbers:
                return numbers[value]
            known = (
                graph.size_of(value) if isinstance(value.type, ir.IndexType) else repr(graph.constant(value))
            )
            return str(value.type), known

        parameters = tuple(dataclasses.replace(graph.type_of(value), device=None) for value in numbers)
        body = tuple((node.op, *map(source, node.inputs)) for node in self.nodes)
        results = tuple(numbers[node.result] for node in self.results)
        device_type = self.root.type.device and self.root.type.device.type
        scatter = self.overwrites, self.has_checked_indices
        return device_type, repr(self.schedule), scatter, len(self.buffers), parameters, body, results

    def walk(self, start: Access, stop: Callable[[Access], bool] = lambda _: False) -> Iterator[Access]:
        """Every access that `start` needs, each after its own needs. It does not look behind a `stop`."""
        seen = {start}
        stack = [(start, iter(self.needs(start, stop)))]
        while stack:
            access = next((needed for needed in stack[-1][1] if needed not in seen), None)
            if access is None:
                yield stack.pop()[0]
            else:
                seen.add(access)
                stack.append((access, iter(self.needs(access, stop))))

    def needs(self, access: Access, stop: Callable[[Access], bool]) -> Iterable[Access]:
        node = self.member(access.value)
        return () if node is None or access.is_void or stop(access) else self.graph.reads(node, access)

    def stored(self, access: Access) -> Access:
        """Where an element of a view lies in one of `buffers`."""
        while node := self.member(access.value):
            (access,) = self.graph.reads(node, access)
        return access

    def root_access(self, index: Index) -> Access:
        """The element of the first result that element `index` of the anchor becomes.

        With a gate, `index` is in the first half.
        """
        assert self.anchor is not None
        if self.has_gate:
            row = flatten(index[:-1], self.anchor.type.shape[:-1])
            return Access(self.root.result, (*unflatten(row, self.root.type.shape[:-1]), index[-1]))
        graph, indices = self.graph, {self.anchor.result: index}
        for node in self.nodes:
            for value in node.inputs:
                if value in indices and graph.is_one_to_one(node, value):
                    indices[node.result] = node.op.target(indices[value], node.type, graph.type_of(value))
        return Access(self.root.result, indices[self.root.result])

    def anchor_elements(self, root: Access) -> list[Access]:
        """The one that the element `root` needs or, with a gate, the one in each half."""
        anchor = self.anchor
        assert anchor is not None
        needed = self.walk(root, lambda access: access.value == anchor.result)
        found = [access for access in needed if access.value == anchor.result]
        return found if sizes.at_most(*(found[at].offset(self.graph) for at in (0, -1))) else found[::-1]

    def stores(self, root: Access) -> list[Access]:
        """The element of each result that is computed on the way to the element `root` of the first."""
        found = {root.value: root}
        for node in reversed(self.nodes) if len(self.results) > 1 else ():
            if node.result in found and node is not self.anchor:
                for read in self.graph.reads(node, found[node.result]):
                    if self.graph.is_one_to_one(node, read.value):
                        found.setdefault(read.value, read)
        return [found[node.result] for node in self.results]


def by_value(graph: Graph, value: ir.Value) -> bool:
    """Whether it is the copy of a rank-0 CPU tensor, which kernels take as one of their `scalars`."""
    node = graph.node(value)
    if node is None or not isinstance(node.op, Copy) or BY_VALUE not in node.operation.attributes:
        return False
    return node.type.rank == 0 and graph.type_of(node.inputs[0]).device == CPU
