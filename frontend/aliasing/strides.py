"""Finds the inputs whose strides change what a model computes.

`reshape` and its kin give a view for some strides and a copy for others. That shows when the model writes to
one side of such a call and then reads the other. `as_strided` reads other elements for other strides. A
program does what eager does for the example's strides.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch
from torch import fx

from devir.frontend.aliasing.views import example_place, parent_of
from devir.frontend.aliasing.writes import is_write
from devir.frontend.origins import position_of
from devir.frontend.torch_internals import name_of, statically_known_true
from devir.runtime.call.convention import LayoutRule

_RESHAPES = ("reshape", "reshape_as", "flatten")
MAY_COPY = (*_RESHAPES, "contiguous", "ravel")
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
# Their results are dense, whatever the strides of their operands.
_DENSE = ("new_", "linear", "matmul", "mm", "bmm", "addmm", "embedding")

# Tensors that share memory, each with its parent.
Family = dict[fx.Node, fx.Node | None]


def deciding_inputs(graph: fx.Graph, has_fixed_strides: bool) -> dict[fx.Node, list[fx.Node]]:
    """The tensors whose strides do, inputs or not, each with the calls that it decides.

    `has_fixed_strides` says that the model gives `as_strided` the same numbers for any layout.
    """
    calls = [call for call, before, after in _sides(graph) if _shows(call, before, after)]
    calls += filter(_reads_by_strides, graph.nodes) if has_fixed_strides else ()
    found: dict[fx.Node, list[fx.Node]] = {}
    for call in calls:
        for source in stride_sources(call.all_input_nodes[0]):
            found.setdefault(source, []).append(call)
    return found


def deciding_shared(graph: fx.Graph, kept: Set[fx.Node]) -> Iterator[fx.Node]:
    """The tensors whose strides decide whether one in `kept` shares memory with another, or with an input."""
    for call, before, after in _sides(graph):
        if after & kept and any(node in kept or node.op == "placeholder" for node in before):
            yield from stride_sources(call.all_input_nodes[0])


def _reads_by_strides(node: fx.Node) -> bool:
    """Whether it is an `as_strided` of a tensor that has not been made contiguous."""
    if not name_of(node.target).startswith("as_strided"):
        return False
    operand = node.all_input_nodes[0]
    # The tracer marks a `contiguous` that gave its operand back on an alias of that.
    marks = (mark for user in operand.users if name_of(user.target) == "alias" for mark in user.users)
    return not any(name_of(each.target) == "contiguous" for each in (operand, *marks))


def _sides(graph: fx.Graph) -> Iterator[tuple[fx.Node, set[fx.Node], set[fx.Node]]]:
    """Each call that may copy, with the tensors before it and after it that share memory if none does."""
    calls = [node for node in graph.nodes if _may_copy(node)] if any(map(_written, graph.nodes)) else []
    parents = {call: call.all_input_nodes[0] for call in calls}
    families: dict[fx.Node, Family] = {}
    for node in graph.nodes if calls else ():
        parent = parents.get(node) or parent_of(node)
        families[node] = families[parent] if parent else {}
        families[node][node] = parent
    for call in calls:
        after = {call}
        for node, parent in families[call].items():
            if parent in after:
                after.add(node)
        yield call, families[call].keys() - after, after


def _shows(call: fx.Node, before: Set[fx.Node], after: Set[fx.Node]) -> bool:
    """Whether one side of the call is written to, and the other is seen afterwards."""
    for side, other in ((before, after), (after, before)):
        writes = [user for node in side for user in node.users if user > call and node in _written(user)]
        # The tracer's mark of a `contiguous` that gave its operand back has no users, and so no sides.
        if writes and not call.users and name_of(call.target) == "contiguous":
            return True
        if writes and any(node.op != "call_function" for node in other):
            return True
        if writes and max((user for node in other for user in node.users), default=call) >= min(writes):
            return True
    return False


def layout_rule(position: int, example: torch.Tensor, calls: Sequence[fx.Node]) -> LayoutRule:
    place, where = example_place(example), position_of(calls[0])
    reason = name_of(calls[0].target) + (f" at {where.file}:{where.line}" if where else "")
    # A size of 1 can turn a copy into a view.
    copies = not all(map(parent_of, filter(_may_copy, calls)))
    long_dims = tuple(dim for dim, size in enumerate(place.shape) if copies and size > 1)
    return LayoutRule(position, place.layout(), long_dims, reason)


def _written(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[:1] if is_write(node) else []


def _may_copy(node: fx.Node) -> bool:
    if name_of(node.target) == "to":
        return any(each in _FORMATS for each in (*node.args[1:], *node.kwargs.values()))
    if name_of(node.target) not in _RESHAPES:
        return name_of(node.target) in MAY_COPY
    # One that only splits dimensions is always a view.
    before, after = (_cuts(each.meta["val"].shape) for each in (node.all_input_nodes[0], node))
    return not all(any(statically_known_true(cut == other) for other in after) for cut in before)


def _cuts(shape: Sequence[Any]) -> list[Any]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def stride_sources(start: fx.Node) -> Iterator[fx.Node]:
    """The tensors whose strides may pass on to those of `start`."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        yield node
        if not name_of(node.target).startswith(_DENSE):
            inputs = _written(node) or node.all_input_nodes
            passing = {each for each in inputs if not isinstance(each.meta.get("val"), torch.SymInt)} - seen
            seen |= passing
            pending += passing
