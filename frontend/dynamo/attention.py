"""Undoes PyTorch's choice of an attention kernel, which it makes while AOTAutograd traces."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from devir.frontend.torch_internals import schema_of, statically_known_true

aten = torch.ops.aten

_FLASH = aten._scaled_dot_product_flash_attention.default
_KERNELS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    _FLASH,
)
_SHARED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def restore_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _KERNELS:
            _restore(node)


def _restore(node: Any) -> None:
    """Unless a gradient needs the kernel's other results."""
    parts = [user for user in node.users if user.users]
    if len(parts) != 1 or parts[0].args[1] != 0:
        return
    names = (argument.name for argument in schema_of(node.target).arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    given.setdefault("attn_mask", given.get("attn_bias"))
    queries, keys = (given[name].meta["val"].shape[-2] for name in ("query", "key"))
    if node.target is _FLASH and given.get("is_causal") and not statically_known_true(queries == keys):
        return  # Its triangle starts from the last key, and not from the first.
    (result,), unused = parts, [user for user in node.users if not user.users]
    result.target, result.args = aten.scaled_dot_product_attention.default, ()
    result.kwargs = {name: given[name] for name in _SHARED_ARGUMENTS if name in given} | {"enable_gqa": True}
    for spent in (*unused, node):
        node.graph.erase_node(spent)
