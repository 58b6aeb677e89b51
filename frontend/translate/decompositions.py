"""PyTorch's own definitions of ops in terms of others, traced one op at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from devir.frontend.rules.registry import Unsupported
from devir.frontend.torch_internals import (
    FakeTensorMode,
    OpOverload,
    decomposition_table,
    enable_python_dispatcher,
    ignore_backend_decomps,
    is_composite,
    is_mutable,
    make_fx,
    pytree,
)
from devir.frontend.translate.symbols import SYMBOLIC

TRACED = (torch.Tensor, *SYMBOLIC)


def definitions(op: OpOverload) -> list[Callable[..., Any]]:
    """Best first: what eager itself runs, then the tables, and for a prim the ATen ops that it stands for."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    found = [
        op.decompose if is_composite(op) else None,
        None if is_random else decomposition_table.get(op),
        getattr(op, "impl_aten", None),
    ]
    return [definition for definition in found if definition is not None]


def signature_of(op: OpOverload, operands: Any) -> str:
    """Equal for calls that decompose alike."""
    described = pytree.tree_map_only(torch.Tensor, lambda x: (list(x.shape), x.dtype), operands)
    return f"{op}{described}"


def trace(definition: Callable[..., Any], operands: Any, fake_mode: FakeTensorMode) -> fx.GraphModule:
    """A pure graph whose inputs are the leaves of `operands`, an (args, kwargs) pair, that are `TRACED`."""
    leaves, nesting = pytree.tree_flatten(operands)

    def call(*inputs: Any) -> Any:
        remaining = iter(inputs)
        args, kwargs = nesting.unflatten(
            [next(remaining) if isinstance(x, TRACED) else _on_host(x) for x in leaves]
        )
        result = definition(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
        if result is NotImplemented:
            raise NotImplementedError("it does not cover these arguments")
        return tuple(result) if isinstance(result, tuple) else result

    try:
        with (
            fake_mode,
            enable_python_dispatcher(),
            ignore_backend_decomps(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            module = make_fx(call)(*_fresh(leaves))
            if any(is_mutable(node.target) for node in module.graph.nodes):
                module = make_fx(torch.func.functionalize(_without_prims(module)))(*_fresh(leaves))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unsupported(f"is not supported, and PyTorch's decomposition of it fails ({cause})") from error
    module.graph.eliminate_dead_code()
    return module


def _without_prims(module: fx.GraphModule) -> Callable[..., Any]:
    """Functionalization knows only ATen's views."""
    for node in module.graph.nodes:
        node.target = getattr(node.target, "impl_aten", node.target)
    return fx.Interpreter(module).run


def _on_host(leaf: Any) -> Any:
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _fresh(leaves: Sequence[Any]) -> list[Any]:
    """Dense host tensors that share no memory, since strides and devices mean nothing to a definition."""
    return [
        torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu") if isinstance(leaf, torch.Tensor) else leaf
        for leaf in leaves
        if isinstance(leaf, TRACED)
    ]
