"""Keeps from AOTAutograd the writes that it would get wrong when it makes a graph functional."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from devir.frontend.aliasing.strides import MAY_COPY
from devir.frontend.aliasing.views import DROPOUTS, example_place, is_idle, repeats, storages
from devir.frontend.torch_internals import StorageWeakRef, was_written

# `x.data = y` becomes one of these.
_REBINDS = ("set_", "shallow_copy_data_")
_DROPOUTS = (*DROPOUTS, "dropout1d", "dropout2d", "dropout3d")
_STATISTICS = ("running_mean", "running_var")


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
    written = _written_memory(nodes)
    groups = [module.graph.find_nodes(op="placeholder"), *map(_targets, nodes)]
    return any(_share(group, written) for group in groups) or _writes_through_overlap(module, written)


def relies_on_written_strides(module: fx.GraphModule) -> bool:
    """Whether an input that is written and not contiguous is reshaped, or has dynamic strides.

    AOTAutograd gives such an input's new value other strides, and then makes its views by the old ones.
    """
    nodes = module.graph.nodes
    written = _written_memory(nodes)
    inputs = [each for node in module.graph.find_nodes(op="placeholder") for each in _tensors(node)]
    strided = [each for each in inputs if storages(each) & written and example_place(each).layout()]
    calls = (node for node in nodes if _name(node) in MAY_COPY or "memory_format" in node.kwargs)
    reshaped = storages([_tensors(each) for call in calls for each in call.all_input_nodes])
    is_dynamic = any(isinstance(stride, torch.SymInt) for each in strided for stride in each.stride())
    return is_dynamic or bool(storages(strided) & reshaped)


def _written_memory(nodes: Iterable[fx.Node]) -> set[StorageWeakRef]:
    """Tracing counts no write to a list or to running statistics, and one to `x.data` not against `x`."""
    counted = [each for node in nodes for each in _tensors(node) if was_written(each)]
    return storages([counted, [_tensors(target) for node in nodes for target in _targets(node)]])


def _share(nodes: Iterable[fx.Node], memory: set[StorageWeakRef]) -> bool:
    found = [storage for node in nodes for each in _tensors(node) for storage in storages(each) & memory]
    return len(set(found)) < len(found)


def _writes_through_overlap(module: fx.GraphModule, memory: set[StorageWeakRef]) -> bool:
    """Whether it writes through `unfold`, to a view that holds an element twice, or under `as_strided`."""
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
        written = [each for each in examples if storages(each) & memory]
        if written and _name(node).startswith("as_strided"):
            return True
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
    return returns_it or operand in _targets(node)


def _targets(node: fx.Node) -> list[fx.Node]:
    """The operands that a call writes to, as far as its spelling shows."""
    if not node.op.startswith("call"):
        return []
    name = _name(node).partition(".")[0]
    written: list[Any] = [node.kwargs.get("out")]
    if "batch_norm" in name:
        is_functional = node.target is torch.nn.functional.batch_norm
        operands = (*_STATISTICS, "weight", "bias") if is_functional else ("weight", "bias", *_STATISTICS)
        given = dict(zip(("input", *operands, "training"), node.args, strict=False)) | node.kwargs
        written += map(given.get, _STATISTICS) if given.get("training") else ()
    elif node.target is operator.setitem or (name.endswith("_") and not name.endswith("__")):
        written += node.args[:1]
    targets: list[fx.Node] = []
    fx.map_arg(written, targets.append)
    return targets
