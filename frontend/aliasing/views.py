"""Finds the ops of a graph whose results share memory with an operand, as they would in eager."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from devir.frontend.graph.editing import evaluated, inline, replace
from devir.frontend.graph.symbols import hint_of
from devir.frontend.rules.registry import bound
from devir.frontend.torch_internals import OpOverload, StorageWeakRef, name_of, pytree
from devir.runtime.memory.overlap import Place

aten = torch.ops.aten

_PARENT = "devir_parent"

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# They may give an operand or a view of it, though their schemas do not say so.
_UNDECLARED = (
    *("type_as", "einsum", "sum_to_size", "conj_physical", "to_dense", "_unsafe_view"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "cartesian_prod"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
)


def parent_of(node: fx.Node) -> fx.Node | None:
    """The operand whose memory the node's value shares, if any."""
    inputs = node.all_input_nodes
    if node.target is aten.lift_fresh_copy.default:  # Its example shares the memory of the literal.
        return None
    if node.target is operator.getitem:
        return inputs[0] if parent_of(inputs[0]) else None
    return inputs[0] if node.meta.get(_PARENT) else _sharing(node, node.meta.get("val"))


def make_view(node: fx.Node) -> None:
    """Say that the node shares the memory of its first operand, whatever their examples show."""
    node.meta[_PARENT] = True


def make_alias(node: fx.Node) -> None:
    node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    node.meta["val"] = evaluated(node)


def restore_sharing(node: Any) -> bool:
    """The examples of a program from a file share no memory, and PyTorch traces an idle dropout as a copy.

    It needs `evaluating` and the nodes in their order, and says whether it has made other nodes of this one.
    """
    op, name = node.target, name_of(node.target)
    if name.removesuffix("_") in DROPOUTS and is_idle(*bound(op, node.args, node.kwargs)[1:]):
        make_alias(node)
        return True
    if name in _UNDECLARED and isinstance(node.args[0], list):  # Each result has a parent of its own.
        replace(node, inline(node, op.decompose, *node.args, **node.kwargs))
        return True
    if isinstance(op, OpOverload) and (op.is_view or name in _UNDECLARED) and not parent_of(node):
        node.meta[_PARENT] = _sharing(node, evaluated(node)) is not None
    return False


def is_idle(probability: Any, is_training: Any) -> bool:
    """Whether a dropout gives its input back."""
    return not is_training or probability == 0


def repeats(example: torch.Tensor) -> bool:
    """Whether two of its elements may lie at one place in memory."""
    place = example_place(example)
    return all(place.shape) and place.repeats()


def example_place(example: torch.Tensor) -> Place:
    """In elements, for the examples' sizes."""
    shape, strides = ([int(hint_of(size)) for size in sizes] for sizes in (example.shape, example.stride()))
    return Place(0, shape, strides, itemsize=1)


def _sharing(node: fx.Node, value: Any) -> fx.Node | None:
    own = storages(value)
    return next((each for each in node.all_input_nodes if own & storages(each.meta.get("val"))), None)


def storages(value: Any) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(leaf.untyped_storage())
        for leaf in pytree.tree_leaves(value)
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    }
