"""What the inputs of one of Dynamo's graphs are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from devir.frontend.torch_internals import is_any_autocast_enabled, storage_address


def examples_of(module: fx.GraphModule) -> list[Any]:
    """The fake tensors and symbolic numbers that Dynamo traced with."""
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def weights_among(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The parameters and buffers of fixed size, by their positions."""
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {position: value for position, (node, value) in enumerate(pairs) if _is_weight(node, value)}


def _is_weight(node: fx.Node, value: Any) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    if not (isinstance(value, torch.nn.Parameter) or is_static) or not is_plain(value):
        return False
    return all(isinstance(size, int) for size in node.meta["example_value"].shape)


def is_plain(value: Any) -> bool:
    if not torch.is_tensor(value):
        return isinstance(value, int | torch.SymInt)
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def needs_grad(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)


def are_for_plain_inference(inputs: Sequence[Any]) -> bool:
    return not needs_grad(inputs) and not is_any_autocast_enabled() and all(map(is_plain, inputs))


def share_memory(inputs: Sequence[Any]) -> bool:
    addresses = [storage_address(each) for each in inputs if torch.is_tensor(each) and each.numel()]
    return len(set(addresses)) < len(addresses)
