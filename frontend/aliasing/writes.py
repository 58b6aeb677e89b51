"""Turns each op that writes to an operand into a pure op and a `copy_`, which `aliases` then follows."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import fx

from devir.frontend.aliasing.views import make_alias, make_view, restore_sharing
from devir.frontend.graph.decompositions import definitions, evaluating, fill_diagonal
from devir.frontend.graph.editing import fake_mode_of, inline, insert, replace
from devir.frontend.graph.symbols import hint_of
from devir.frontend.origins import position_of, refusal
from devir.frontend.rules.registry import paired
from devir.frontend.torch_internals import (
    OpOverload,
    is_mutable,
    name_of,
    schema_of,
    statically_known_true,
    without_guards,
)
from devir.runtime import interrupts

aten = torch.ops.aten

_WRITE = "devir_write"
_ALIASING = (aten.detach_.default, aten.requires_grad_.default)
# A factory takes these, where its form with `out=` takes them from that tensor.
_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")


def is_write(node: fx.Node) -> bool:
    return _WRITE in node.meta


def mark_write(copy: fx.Node) -> None:
    """Make a `copy_` a pure `copy` that is known to write."""
    copy.meta[_WRITE], copy.target = True, aten.copy.default
    make_view(copy)


def eager_target(node: fx.Node) -> Any:
    """The node's op, but in place again if it is a write."""
    return aten.copy_.default if is_write(node) else node.target


def mark_writes(graph: fx.Graph) -> bool:
    """Leave no write but marked copies, and say whether that could be done."""
    if not any(is_mutable(node.target) or _updates_statistics(node) for node in graph.nodes):
        return True
    fake_mode = fake_mode_of(graph)
    with evaluating(fake_mode), without_guards(fake_mode), torch.autocast("cpu", enabled=False):
        node = next(iter(graph.nodes))
        while node.op != "output":
            interrupts.poll()
            previous = node.prev
            # What replaces a node may need rewriting too.
            node = previous.next if _rewrite(node) else node.next
    return not any(is_mutable(node.target) for node in graph.nodes)


def _rewrite(node: Any) -> bool:
    """Whether it has made other nodes of this one."""
    op = node.target
    if op is aten.copy_.default:
        mark_write(node)
        return False
    if op in _ALIASING:
        make_alias(node)
    elif _updates_statistics(node):
        _split_statistics(node)
    elif restore_sharing(node):
        return True
    elif not is_mutable(op):
        return False
    elif torch.Tag.inplace_view in op.tags:
        return _rewrite_inplace_view(node)
    elif op is aten.fill_diagonal_.default and not _given(node).get("wrap"):
        replace(node, inline(node, fill_diagonal, *node.args[:2]))
    elif twin := _twin(op):
        _split(node, twin)
    elif found := definitions(op):
        replace(node, inline(node, found[0], *node.args, **node.kwargs))
    else:
        return False
    return True


def _given(node: Any) -> dict[str, Any]:
    return {argument.name: value for argument, value in paired(node.target, node.args, node.kwargs)}


def _split(node: Any, twin: OpOverload) -> None:
    arguments = paired(node.target, node.args, node.kwargs)
    targets = [value for argument, value in arguments if argument.is_write]
    names = [argument.name for argument in schema_of(twin).arguments]
    kwargs = {name: value for name, value in node.kwargs.items() if name in names}
    if (
        "dtype" in names
        and any(argument.is_out for argument, _ in arguments)
        and not _given(node).get("dtype")
    ):
        kwargs["dtype"] = targets[0].meta["val"].dtype
    pure = insert(node, twin, *node.args, **kwargs)
    values = (
        [pure]
        if len(targets) == 1
        else [insert(node, operator.getitem, pure, at) for at in range(len(targets))]
    )
    results = [_copied(node, target, value) for target, value in zip(targets, values, strict=True)]
    replace(node, results[0] if len(results) == 1 else results)


def _copied(node: fx.Node, target: fx.Node, value: fx.Node) -> fx.Node:
    old, new = target.meta["val"], value.meta["val"]
    if list(map(hint_of, old.shape)) == list(map(hint_of, new.shape)):
        return insert(node, aten.copy_.default, target, value)
    # An `out=` tensor of another shape gets new memory.
    _refuse_for_input(node, target)
    return insert(node, aten._to_copy.default, value, dtype=old.dtype)


def _rewrite_inplace_view(node: Any) -> bool:
    """The nodes after it read this node, and not its operand, so it need not change that one."""
    op, x = node.target, node.args[0]
    _refuse_for_input(node, x)
    if op is aten.set_.source_Tensor:
        node.args = node.args[1:]
        make_alias(node)
    elif name_of(op) in ("resize_", "resize_as_") and _shrinks(node):
        replace(node, inline(node, _leading_elements, *node.args[:2]))
    elif twin := _twin(op):
        node.target = twin
        node.meta["val"] = node.meta["val"] if twin.is_view else torch.empty_like(node.meta["val"])
    else:
        return False
    return True


def _shrinks(resize: Any) -> bool:
    return statically_known_true(resize.meta["val"].numel() <= resize.args[0].meta["val"].numel())


def _leading_elements(x: torch.Tensor, like: Any) -> torch.Tensor:
    shape = like.shape if torch.is_tensor(like) else like
    return x.view(-1)[: math.prod(shape)].view(shape)


def _refuse_for_input(node: fx.Node, target: fx.Node) -> None:
    while is_write(target):
        target = target.all_input_nodes[0]
    if target.op == "placeholder":
        message = (
            f"{node.target} changes the shape or strides of an input or buffer; use a view of it instead"
        )
        raise refusal(message, position_of(node))


@functools.cache
def _twin(op: OpOverload) -> OpOverload | None:
    """The pure op whose results are what `op` writes, in place or to `out=`."""
    name = name_of(op)
    if op.namespace != "aten" or name.startswith("_foreach_"):
        return None
    packet = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)
    written = sum(argument.is_write for argument in schema_of(op).arguments)
    for twin in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        fits = _parameters(twin) == _parameters(op) and len(schema_of(twin).returns) == written
        if fits and not is_mutable(twin):
            return twin
    return None


def _parameters(op: OpOverload) -> list[str]:
    arguments = schema_of(op).arguments
    return [str(each.type) for each in arguments if not each.is_out and each.name not in _OPTIONS]


def _updates_statistics(node: Any) -> bool:
    """The schemas of batch norm and its kin hide that they write to their running statistics."""
    name = name_of(node.target)
    if not ("batch_norm" in name or name == "instance_norm") or "functional" in name or "backward" in name:
        return False
    given = _given(node)
    return (
        bool(given.get("training") or given.get("use_input_stats")) and given.get("running_mean") is not None
    )


def _split_statistics(node: Any) -> None:
    given = _given(node)
    operands = (given[name] for name in ("input", "running_mean", "running_var", "momentum"))
    inline(node, _update_statistics, *operands, is_per_instance="use_input_stats" in given)
    given["running_mean"] = given["running_var"] = None
    node.args, node.kwargs = tuple(given.values()), {}
    if name_of(node.target) == "_native_batch_norm_legit":
        node.target = aten.native_batch_norm.default


def _update_statistics(
    x: torch.Tensor, mean: torch.Tensor, var: torch.Tensor, momentum: float, is_per_instance: bool
) -> None:
    dims = [*([] if is_per_instance else [0]), *range(2, x.dim())]
    found = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), dims)
    for running, new in zip((var, mean), found, strict=True):
        running.copy_((1 - momentum) * running + momentum * (new.mean(0) if is_per_instance else new))
