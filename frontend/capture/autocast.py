"""Writes out the casts that autocast makes, of which an exported program has only the results' dtypes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from devir.frontend.capture.graphs import autocast_of, evaluated, examples_of, inline, insert, replace
from devir.frontend.origins import origin_of, position_of, refusal
from devir.frontend.torch_internals import OpOverload, has_autocast_rule, is_composite, pytree
from devir.frontend.translate.decompositions import record

aten = torch.ops.aten

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def insert_casts(graph: fx.Graph) -> None:
    """For the model's own autocast blocks, and for one around the compilation. It needs `evaluating`."""
    around = {
        kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
    }
    for node in list(graph.nodes):
        autocast = {**around, **autocast_of(node)}
        if not isinstance(node.target, OpOverload) or not any(autocast.values()):
            continue
        operands = [each for each in pytree.tree_leaves(examples_of(node.args)) if torch.is_tensor(each)]
        if not any(operand.dtype in _CASTABLE for operand in operands):
            continue
        origin, example_type = origin_of(node), operands[0].device.type
        device_type = example_type if origin is None or origin.device.is_cpu else "cuda"
        if dtype := autocast.get(device_type):
            with torch.autocast("cpu", dtype):
                _cast(node, device_type, is_traced_there=device_type == example_type)


def _cast(node: Any, device_type: str, is_traced_there: bool) -> None:
    op = node.target
    has_rule = has_autocast_rule(op, device_type)
    if not has_rule and not _calls_rule(node, device_type):
        return
    if not is_traced_there or (device_type != "cpu" and not has_rule):
        raise refusal(
            f"CUDA autocast would change the dtype of {op.overloadpacket}, which devir cannot follow; "
            "turn it off, and convert the model and its inputs with .half() or .bfloat16()",
            position_of(node),
        )
    if not has_rule:
        replace(node, inline(node, op.decompose, *node.args, **node.kwargs))
        return
    # Whether a rule lowers, raises or promotes, it brings the operands to the dtype of the result.
    dtype = pytree.tree_leaves(node.meta["val"])[0].dtype

    def cast(operand: fx.Node) -> fx.Node:
        old = getattr(operand.meta.get("val"), "dtype", None)
        if old is dtype or old not in _CASTABLE or dtype not in _CASTABLE:
            return operand
        return insert(node, aten._to_copy.default, operand, dtype=dtype)

    if device_type == "cpu" and pytree.tree_leaves(evaluated(node))[0].dtype is not dtype:
        raise refusal("the program was exported under another autocast; export and compile it under the same")
    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), cast)


def _calls_rule(node: Any, device_type: str) -> bool:
    """Whether eager runs the op as others, of which autocast changes one."""
    if (
        node.target.is_view
        or not is_composite(node.target)
        or not torch.is_tensor(pytree.tree_leaves(node.meta.get("val"))[0])
    ):
        return False
    parts = record(node.target.decompose, examples_of((node.args, node.kwargs))).graph.nodes
    return any(has_autocast_rule(part.target, device_type) for part in parts)
