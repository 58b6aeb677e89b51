"""Keeps from AOTAutograd the writes that it would get wrong when it makes a graph functional."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from devir.frontend.aliasing.views import DROPOUTS, is_idle, repeats, storages
from devir.frontend.torch_internals import was_written

# `x.data = y` becomes one of these.
_REBINDS = ("set_", "shallow_copy_data_")
_DROPOUTS = (*DROPOUTS, "dropout1d", "dropout2d", "dropout3d")


def remove_idle_dropouts(module: fx.GraphModule) -> None:
    """Eager returns the input itself, and tracing a copy, which would hide later writes from each other."""
    for node in module.graph.nodes:
        if node.op == "call_function" and _name(node) in _DROPOUTS and node.args:
            given = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
            probability, is_training = given.get("p", 0.5), given.get("train", given.get("training", True))
            if is_idle(probability, is_training):
                node.replace_all_uses_with(given["input"])
                module.graph.erase_node(node)
    module.recompile()


def rebinds(module: fx.GraphModule) -> bool:
    return any(node.op.startswith("call") and _name(node) in _REBINDS for node in module.graph.nodes)


def writes_to_overlapping_memory(module: fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    lists = [
        node.args[0] for node in nodes if _name(node).startswith("_foreach_") and _name(node).endswith("_")
    ]
    groups = [module.graph.find_nodes(op="placeholder"), *lists]
    return any(map(_share_written_memory, groups)) or _writes_through_overlap(module)


def _share_written_memory(nodes: Iterable[fx.Node]) -> bool:
    written = [
        storage
        for node in nodes
        for each in _tensors(node)
        if was_written(each)
        for storage in storages(each)
    ]
    return len(set(written)) < len(written)


def _writes_through_overlap(module: fx.GraphModule) -> bool:
    """Whether it writes through `unfold`, or to a view that holds some element twice."""
    overlapping: set[fx.Node] = set()  # with the views of those
    for node in module.graph.nodes:
        if not node.op.startswith("call"):
            continue
        examples = _tensors(node)
        for operand in overlapping.intersection(node.all_input_nodes):
            if _writes(node, operand):
                return True
            if storages(examples) & storages(_tensors(operand)):
                overlapping.add(node)
        written = [each for each in examples if each.layout is torch.strided and was_written(each)]
        if written and (_name(node) == "unfold" or any(map(repeats, written))):
            overlapping.add(node)
    return False


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    example: Any = node.meta.get("example_value")
    return [
        each
        for each in (example if isinstance(example, tuple | list) else [example])
        if torch.is_tensor(each)
    ]


def _writes(node: fx.Node, operand: fx.Node) -> bool:
    returns_it = node.meta.get("example_value") is operand.meta.get("example_value")
    is_in_place = node.target is operator.setitem or _name(node).endswith("_")
    targets: list[fx.Node] = []
    fx.map_arg((node.args[:1] if is_in_place else (), node.kwargs.get("out")), targets.append)
    return returns_it or operand in targets
