"""Splits a graph into segments that devir compiles, and a graph that PyTorch runs around them.

PyTorch runs the ops that devir lacks. Views and arithmetic on sizes belong to neither side, and are repeated
wherever they are needed. So a result that is a view of an input or of another result really is one.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.views import parent_of
from devir.frontend.aliasing.writes import eager_target, is_write
from devir.frontend.dynamo.fallback import announce
from devir.frontend.dynamo.segment import Compiler, Segment
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.origins import position_of
from devir.frontend.torch_internals import free_unbacked_symbols, is_mutable, pytree
from devir.frontend.translate.importer import Refusals, op_name
from devir.runtime.dtypes import DType


def depends_on_data(example: Any) -> bool:
    leaves = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
    return bool(free_unbacked_symbols(leaves))


class Partition:
    """`weights` are the tensors to pack, by their position among the inputs."""

    def __init__(
        self, owner: fx.GraphModule, graph: fx.Graph, weights: Mapping[int, torch.Tensor], compiler: Compiler
    ) -> None:
        self._owner, self._graph, self._compiler = owner, graph, compiler
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        self._placeholders = graph.find_nodes(op="placeholder")
        self._weights = {self._placeholders[position]: tensor for position, tensor in weights.items()}
        for node in graph.find_nodes(op="get_attr", sort=True):
            if torch.is_tensor(constant := operator.attrgetter(node.target)(owner)):
                self._weights[node] = constant
        for node in Aliases(graph).written:
            self._weights.pop(node, None)
        self._calls = calls = [node for node in graph.nodes if node.op == "call_function"]
        self._light = {node for node in calls if _is_number(node) or (parent_of(node) and not is_write(node))}
        # With the reason for each.
        self.in_pytorch = {node: reason for node in calls if (reason := _obstacle(node))}
        while refused := self._split():
            self.in_pytorch |= refused

    def _split(self) -> dict[fx.Node, str]:
        """Make the segments and import them. Gives the nodes that could not be."""
        for node in [node for node in self.in_pytorch if node.target is operator.getitem]:
            self.in_pytorch.setdefault(node.all_input_nodes[0], self.in_pytorch[node])
        runs: list[list[fx.Node]] = [[]]
        run_of: dict[fx.Node, list[fx.Node]] = {}
        for node in self._calls:
            source = node.all_input_nodes[0] if node.target is operator.getitem else None
            if source in self.in_pytorch:
                self.in_pytorch.setdefault(node, "")
            elif node in self.in_pytorch:
                runs += [[]] if runs[-1] and not _is_number(node) else []
            elif node not in self._light:
                run_of[node] = run_of[source] if source in run_of else runs[-1]
                run_of[node].append(node)
        self._light -= self.in_pytorch.keys()
        runs = [run for run in runs if run]
        members = [self._with_views(run) for run in runs]
        inputs = [_tensor_inputs(nodes) for nodes in members]
        outside = self._reached([*self.in_pytorch, self._graph.output_node()], through_writes=True)
        wanted = outside.union(*inputs)
        self._segments: dict[fx.Node, Segment] = {}  # by the node at which each runs
        refused: dict[fx.Node, str] = {}
        for run, nodes, given in zip(runs, members, inputs, strict=True):
            results = [node for node in run if node in wanted and not is_write(node)]
            if not results and not any(map(is_write, run)):
                continue
            try:
                segment = Segment(nodes, given, results, self._placeholders, self._weights, self._compiler)
                self._segments[run[-1]] = segment
            except Refusals as error:
                refused |= error.reasons
        self._outside = outside
        return refused

    def _reached(self, users: Iterable[fx.Node], through_writes: bool = False) -> set[fx.Node]:
        """What `users` read, directly or through views and sizes."""
        found: set[fx.Node] = set()
        pending = [each for user in users for each in user.all_input_nodes]
        while pending:
            if (node := pending.pop()) in found:
                continue
            found.add(node)
            if node in self._light and (through_writes or not _is_number(node)):
                pending += node.all_input_nodes
            elif through_writes and is_write(node):
                pending += node.all_input_nodes[:1]
        return found

    def _with_views(self, run: list[fx.Node]) -> list[fx.Node]:
        views = [node for node in self._reached(run) if node in self._light and not _is_number(node)]
        return sorted(run + views, key=self._order.__getitem__)

    def compiled(self) -> fx.GraphModule:
        """It takes the graph's inputs."""
        self._warn()
        outer = fx.Graph()
        values: dict[fx.Node, Any] = {}
        waiting: list[fx.Node] = []  # views and sizes, which may read the segment that is still to run

        def copy(node: fx.Node) -> None:
            if is_write(node) and node not in self.in_pytorch:
                values[node] = values[node.all_input_nodes[0]]
            else:
                values[node] = outer.node_copy(node, values.__getitem__)
                values[node].target = eager_target(node)

        def catch_up() -> None:
            for node in waiting:
                copy(node)
            waiting.clear()

        for node in self._graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                copy(node)
            elif node.op == "output" or (node in self.in_pytorch and not _is_number(node)):
                catch_up()
                copy(node)
            elif node in self.in_pytorch or (
                node in self._outside and (node in self._light or is_write(node))
            ):
                waiting.append(node)
            if segment := self._segments.get(node):
                values |= segment.call_in(outer, values)
        return fx.GraphModule(self._owner, outer)

    def _warn(self) -> None:
        for node, reason in self.in_pytorch.items():
            if reason and node.target is not operator.getitem and not _is_bookkeeping(node):
                where = position_of(node)
                announce(_shown(node), f"{where}: {reason}" if where else reason)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _is_bookkeeping(node: fx.Node) -> bool:
    """Arithmetic on sizes, or an assertion about them."""
    return not any(torch.is_tensor(leaf) for leaf in _examples(node)) or "aten.sym_" in str(node.target)


def _shown(node: fx.Node) -> str:
    wraps = op_name(node.target).startswith("auto_functionalized")
    return op_name(node.args[0] if wraps else eager_target(node))


def _examples(node: fx.Node) -> list[Any]:
    return pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def _tensor_inputs(nodes: list[fx.Node]) -> list[fx.Node]:
    read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if not _is_number(each))
    own = set(nodes)
    return [node for node in read if node not in own]


def _obstacle(node: fx.Node) -> str | None:
    """Why the node's values, or those that it reads, cannot be in a program."""
    if is_mutable(node.target):
        return "it changes a tensor in a way that a program cannot"
    examples = _examples(node)
    if depends_on_data(examples):
        return "it has a size or a number that depends on data"
    if any(each.op != "call_function" and "val" not in each.meta for each in node.all_input_nodes):
        return "it is not supported"
    for tensor in filter(torch.is_tensor, examples):
        if str(tensor.dtype).removeprefix("torch.") not in DType.__members__:
            return f"it has a tensor of {tensor.dtype}"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "it has a sparse or nested tensor"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"it has a tensor on {tensor.device}"
    return None
