"""Follows which tensors share memory, so that a write through one is seen through the others.

Each block of memory has a base: the tensor that was made first. The others are chains of views of it. A write
gives the base a new value, and a view that is read afterwards is made again from that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from devir.dialect.builders.array import Array
from devir.frontend.aliasing import write_back
from devir.frontend.aliasing.views import parent_of, repeats
from devir.frontend.aliasing.write_back import Steps
from devir.frontend.aliasing.writes import is_write
from devir.frontend.rules.registry import Unsupported
from devir.frontend.torch_internals import name_of


@dataclass
class _View:
    """`value` holds as long as the base is `base`. `chain` is None if the dialect has no such view."""

    chain: Steps | None
    value: Array
    base: Array


class Aliases:
    """`written` are the bases that the graph writes to, each with its last write. Only they are followed."""

    def __init__(self, graph: fx.Graph) -> None:
        self._parents: dict[fx.Node, fx.Node] = {}
        self._bases: dict[fx.Node, fx.Node] = {}
        self.writes: dict[fx.Node, fx.Node] = {}  # each with its base
        for node in graph.nodes if any(map(is_write, graph.nodes)) else ():
            if (parent := parent_of(node)) is not None:
                self._parents[node], self._bases[node] = parent, self._bases.get(parent, parent)
            if is_write(node):
                self.writes[node] = self._bases[node]
        self.written = {base: write for write, base in self.writes.items()}
        self._current: dict[fx.Node, Array] = {}
        self._views: dict[fx.Node, _View] = {}
        self._sources: dict[fx.Node, _View] = {}  # the parent of each view, as it was then

    def read(self, node: fx.Node, value: Any) -> Any:
        """What `node` holds now, given what it held when it was made."""
        if node in self.written:
            return self._current.setdefault(node, value)
        view = self._views.get(node)
        if view is None:
            return value
        base = self._current[self._bases[node]]
        if view.base is not base:
            self._views[node] = view = _View(view.chain, write_back.replayed(base, _chain(view))[-1], base)
        return view.value

    def record(self, node: fx.Node, value: Any, value_of: Callable[[fx.Node], Any]) -> None:
        """Record a node that has just been translated."""
        base = self._bases.get(node)
        if base is None or base not in self.written:
            return
        parent = self._parents[node]
        source = self._sources[parent] if node.target is operator.getitem else self._view(parent, value_of)
        if is_write(node):
            _check_distinct_elements(node, source.value, value)
            lasts = base.op == "placeholder"
            new = write_back.written(source.base, _chain(source), source.value, value, in_place=lasts)
            self._current[base] = new
            # What lasts is read again from its base, since computing `value` itself would take a copy.
            rereads = (lasts or repeats(node.meta["val"])) and new is not source.base
            self._views[node] = source if rereads else _View(source.chain, value, new)
        elif isinstance(value, Array):
            steps = write_back.steps_to_view(source.value, value)
            chain = None if source.chain is None or steps is None else source.chain + steps
            self._views[node] = _View(chain, value, source.base)
        else:
            self._sources[node] = source

    def _view(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> _View:
        value = value_of(node)
        return _View((), value, value) if node in self.written else self._views[node]


def _check_distinct_elements(write: fx.Node, old: Array, new: Array) -> None:
    """Where a view has an element twice, eager's result depends on the order in which it writes."""
    source = write.all_input_nodes[-1]
    is_uniform = name_of(source.target) in ("fill", "zero") or not source.meta["val"].dim()
    if repeats(write.meta["val"]) and not is_uniform and not write_back.as_scatter(old, new):
        raise Unsupported(
            "writes to a view whose elements overlap, which PyTorch leaves undefined; clone the view first"
        )


def _chain(view: _View) -> Steps:
    if view.chain is None:
        raise Unsupported("uses an unusual kind of view of memory that is written to; clone the view")
    return view.chain
