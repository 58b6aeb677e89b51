"""Copies and edits FX graphs, keeping an example value on each node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from devir.frontend.graph.decompositions import TRACED, record
from devir.frontend.torch_internals import FakeTensor, FakeTensorMode, ShapeEnv, pytree

higher_order = torch.ops.higher_order

_AUTOCAST = "devir_autocast"

# The dtype of each device type's autocast, or None where it is off.
Autocast = Mapping[str, torch.dtype | None]


def flattened(module: fx.GraphModule) -> fx.Graph:
    """A copy of the graph, with the nodes of `no_grad` and `autocast` blocks in line."""
    graph = fx.Graph()
    graph.output(_copy_into(graph, module, None, {}))
    return graph


def autocast_of(node: fx.Node) -> Autocast:
    """What the blocks around a flattened node have said."""
    return node.meta.get(_AUTOCAST, {})


def _copy_into(graph: fx.Graph, module: fx.GraphModule, arguments: Any, autocast: Autocast) -> Any:
    copies: dict[fx.Node, Any] = {}
    if arguments is not None:
        copies.update(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if block := _block(node):
            (body, *operands), inner = block
            operands = fx.map_arg(operands, copies.__getitem__)
            copies[node] = _copy_into(graph, getattr(module, body.target), operands, {**autocast, **inner})
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta[_AUTOCAST] = autocast
    return fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _block(node: Any) -> tuple[Sequence[Any], Autocast] | None:
    if node.target is higher_order.wrap_with_set_grad_enabled:
        return node.args[1:], {}
    if node.target is higher_order.wrap_with_autocast:
        device_type, dtype, is_enabled = node.args[:3]
        return node.args[4:], {device_type: dtype if is_enabled else None}
    return None


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    """That of the calls' examples. In a program that PyTorch has made pure, the inputs may have another."""
    nodes = sorted(graph.nodes, key=lambda node: node.op != "call_function")
    examples = (leaf for node in nodes for leaf in pytree.tree_leaves(node.meta.get("val")))
    first = next((example for example in examples if isinstance(example, FakeTensor)), None)
    return FakeTensorMode(shape_env=ShapeEnv()) if first is None else first.fake_mode


def examples_of(operands: Any) -> Any:
    return fx.map_arg(operands, lambda node: node.meta.get("val"))


def evaluated(node: Any) -> Any:
    """The node's example value, computed again. Like all that follow, this needs `evaluating`."""
    args, kwargs = examples_of((node.args, node.kwargs))
    # PyTorch would refuse to copy to an expanded tensor, though it lets one be filled.
    return args[0] if node.target is torch.ops.aten.copy_.default else node.target(*args, **kwargs)


def insert(before: fx.Node, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """A new call, which has the source line and the module of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = _provenance(before) | {"val": evaluated(node)}
    return node


def inline(before: fx.Node, definition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Insert the ops that `definition` calls, and give its results."""
    examples = examples_of((args, kwargs))
    pairs = zip(pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(examples), strict=True)
    operands = [operand for operand, example in pairs if isinstance(example, TRACED)]
    last = before.prev
    with before.graph.inserting_before(before):
        results = _copy_into(before.graph, record(definition, examples), operands, {})
    while (last := last.next) is not before:
        last.meta = _provenance(before) | {"val": last.meta.get("val")}
    return results


def replace(node: fx.Node, results: Any) -> None:
    """Erase a node in favour of a result for each of its own."""
    if isinstance(results, fx.Node):
        node.replace_all_uses_with(results)
    for part in list(node.users):
        replace(part, results[part.args[1]] if results else None)
    node.graph.erase_node(node)


def _provenance(node: fx.Node) -> dict[str, Any]:
    kept = ("custom", "stack_trace", "nn_module_stack", _AUTOCAST)
    return {key: node.meta[key] for key in kept if key in node.meta}
