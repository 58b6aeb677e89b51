"""Writes out the casts that autocast makes, of which an exported program has only the results' dtypes."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from devir.frontend.graph.decompositions import record
from devir.frontend.graph.editing import autocast_of, evaluated, examples_of, inline, insert, replace
from devir.frontend.graph.symbols import hint_of
from devir.frontend.origins import origin_of, position_of, refusal
from devir.frontend.torch_internals import (
    FakeTensorMode,
    OpOverload,
    has_autocast_rule,
    ignore_backend_decomps,
    is_composite,
    pytree,
    untraced,
)

aten = torch.ops.aten

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def cuda_autocast_dtype(func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    """What CUDA autocast would cast a call's operands to, if the function is one op that has a rule there.

    PyTorch itself is asked, with fake tensors that say that they are on a GPU.
    """
    packet: Any = getattr(aten, re.sub(r"^__|__$", "", func.__name__), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []
    if kwargs.get("out") is not None or not any(has_autocast_rule(op, "cuda") for op in overloads):
        return None

    def on_gpu(value: Any) -> Any:
        if not torch.is_tensor(value):
            return hint_of(value)
        return torch.empty(list(map(hint_of, value.shape)), dtype=value.dtype, device="cuda")

    with untraced(), FakeTensorMode(), ignore_backend_decomps(), sdpa_kernel(SDPBackend.MATH):
        args, kwargs = pytree.tree_map(on_gpu, (args, kwargs))
        dtype = pytree.tree_leaves(func(*args, **kwargs))[0].dtype
    return dtype if dtype in _CASTABLE else None


def cast_to(dtype: torch.dtype, operand: torch.Tensor) -> torch.Tensor:
    return operand.to(dtype) if operand.dtype in _CASTABLE and operand.dtype is not dtype else operand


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
        if (dtype := autocast.get(device_type)) and not (origin and origin.is_autocast):
            with torch.autocast("cpu", dtype):
                _cast(node, device_type, is_traced_there=device_type == example_type)


def _cast(node: Any, device_type: str, is_traced_there: bool) -> None:
    op = node.target
    has_rule = has_autocast_rule(op, device_type)
    if not has_rule and not _calls_rule(node, device_type):
        return
    if not is_traced_there or (device_type != "cpu" and not has_rule):
        raise refusal(
            f"CUDA autocast would change the dtype of {op.overloadpacket} inside this call, which devir "
            "cannot follow; turn it off here, and convert the operands with .half() or .bfloat16()",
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
