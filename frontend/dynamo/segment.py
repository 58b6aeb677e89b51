"""A run of ops as a graph of its own, and the call of its program in the graph around it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from devir.dialect.module import Module
from devir.dialect.registration import COMPILER_LOCK
from devir.frontend.dynamo.calls import ProgramCall, strided
from devir.frontend.dynamo.weights.watching import Watch, readable
from devir.frontend.graph.symbols import SYMBOLIC, hint_of
from devir.frontend.torch_internals import FakeTensorMode, pytree
from devir.frontend.translate.importer import AtenGraph, ModelTensor, Refusals, import_graph
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError
from devir.runtime.program import Program

aten = torch.ops.aten


@dataclass(frozen=True)
class Compiler:
    compile: Callable[[Module], Program]
    open_devices: bool
    packs: bool


class Segment:
    """`nodes`, which read the tensors `inputs`, and sizes that follow from the graph's `placeholders`."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        results: Sequence[fx.Node],
        placeholders: Sequence[fx.Node],
        weights: Mapping[fx.Node, torch.Tensor],
        compiler: Compiler,
    ) -> None:
        self._graph, self._compiler, self._results = fx.Graph(), compiler, results
        self._plain = [node for node in inputs if node not in weights]
        self._packed = [node for node in inputs if node in weights]
        self._weights = [weights[node] for node in self._packed]
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
        own = set(nodes)
        self._copies = {
            node: self._placeholder(node.name, node.meta["val"]) for node in read if node not in own
        }
        self._sizes = _missing_sizes([*read, *nodes], self._plain, placeholders)
        self._carriers = [
            self._placeholder(f"size{at}", size.carrier()) for at, size in enumerate(self._sizes)
        ]
        for node in nodes:
            self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
        self._orders = [_memory_order(node.meta["val"]) for node in results]
        self._graph.output([self._dense(*pair) for pair in zip(results, self._orders, strict=True)])
        self._watch = Watch(dict(enumerate(self._weights)))
        try:
            self._first = self._import({at: self._weights[at] for at in self._watch.positions})
        except Refusals as error:
            originals = {copy: node for node, copy in self._copies.items()}
            error.reasons = {originals[copy]: reason for copy, reason in error.reasons.items()}
            raise

    def _placeholder(self, name: str, example: Any) -> fx.Node:
        node = self._graph.placeholder(name)
        node.meta["val"] = example
        return node

    def _dense(self, result: fx.Node, order: list[int]) -> fx.Node:
        """A program's results are row-major, so it returns the dimensions in their order in memory."""
        if order == sorted(order):
            return self._copies[result]
        node = self._graph.call_function(aten.permute.default, (self._copies[result], order))
        node.meta = {"val": result.meta["val"].permute(order), "stack_trace": result.meta.get("stack_trace")}
        return node

    def _import(self, packed: Mapping[int, torch.Tensor]) -> Module:
        """The weights that are not among `packed`, which is by position, become the last arguments."""
        weights, arguments = {}, [*(self._copies[node] for node in self._plain), *self._carriers]
        for position, node in enumerate(map(self._copies.__getitem__, self._packed)):
            if (tensor := packed.get(position)) is not None:
                if (tensor.shape, tensor.dtype) != (node.meta["val"].shape, node.meta["val"].dtype):
                    raise ArgumentError("a weight has another shape or dtype than it was compiled with")
                weights[node] = ModelTensor(node.name, readable(tensor), Device.of(tensor.device))
            else:
                arguments.append(node)
        source = AtenGraph(
            self._graph, {node.name: (node, None) for node in arguments}, weights, is_guarded=True
        )
        with COMPILER_LOCK:
            return import_graph(source, self._compiler.open_devices)

    def call_in(self, outer: fx.Graph, values: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
        """Compile, and add the call to a graph that has `values`. Gives the results."""
        compile = self._compiler.compile
        run_program = ProgramCall(
            lambda packed: compile(self._import(packed)), self._weights, self._watch, compile(self._first)
        )
        del self._first, self._weights, self._watch  # They would keep the user's weights alive.
        arguments = [values[node] for node in self._plain] + [
            size.carry(outer, values) for size in self._sizes
        ]
        call = outer.call_function(run_program, (arguments, [values[node] for node in self._packed]))
        results = {}
        for position, (node, order) in enumerate(zip(self._results, self._orders, strict=True)):
            results[node] = outer.call_function(operator.getitem, (call, position))
            if order != sorted(order):
                back = [order.index(dim) for dim in range(len(order))]
                results[node] = outer.call_function(strided, (results[node], back))
        return results


def _memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost. What follows relies on eager's strides."""
    strides = list(map(hint_of, example.stride()))
    long = [dim for dim, size in enumerate(example.shape) if not isinstance(size, int) or size > 1]
    places = dict(zip(long, sorted(long, key=lambda dim: -strides[dim]), strict=True))
    return [places.get(dim, dim) for dim in range(example.dim())]


@dataclass(frozen=True)
class _Size:
    """A symbol that is the whole graph's input `node`, or its dimension `dim`.

    It reaches the program as the shape of an empty tensor, since the compiler knows more about those than
    about integers. One that may be negative has to be an integer.
    """

    value: torch.SymInt
    node: fx.Node
    dim: int | None

    @functools.cached_property
    def _is_length(self) -> bool:
        return bool(self.value.node.shape_env.bound_sympy(self.value.node.expr).lower >= 0)

    def carrier(self) -> Any:
        if not self._is_length:
            return self.value
        with FakeTensorMode(shape_env=self.value.node.shape_env):
            return torch.empty(self.value, 0, device="cpu")

    def carry(self, outer: fx.Graph, values: Mapping[fx.Node, fx.Node]) -> fx.Node:
        size = values[self.node]
        size = size if self.dim is None else outer.call_method("size", (size, self.dim))
        return outer.call_function(torch.empty, (size, 0), {"device": "cpu"}) if self._is_length else size


def _numbers(node: fx.Node) -> list[Any]:
    """The node's own value if it is a number, else the sizes of its tensors."""
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return [number for leaf in leaves for number in (leaf.shape if torch.is_tensor(leaf) else [leaf])]


def _missing_sizes(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], placeholders: Sequence[fx.Node]
) -> list[_Size]:
    """The symbols in `nodes` that are no dimension of `inputs`."""

    def expressions(among: Sequence[fx.Node]) -> set[Any]:
        return {each.node.expr for node in among for each in _numbers(node) if isinstance(each, SYMBOLIC)}

    missing = {symbol for expr in expressions(nodes) for symbol in expr.free_symbols} - expressions(inputs)
    found = []
    for node in placeholders if missing else ():
        for dim, number in enumerate(_numbers(node)):
            if isinstance(number, torch.SymInt) and number.node.expr in missing:
                missing.remove(number.node.expr)
                found.append(_Size(number, node, dim if torch.is_tensor(node.meta["val"]) else None))
    return found
