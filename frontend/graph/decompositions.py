"""PyTorch's own definitions of ops in terms of others, traced one op at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from devir.frontend.graph.guards import decides_layout
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.rules.registry import Unsupported
from devir.frontend.torch_internals import (
    FakeTensorMode,
    OpOverload,
    decomposition_table,
    enable_python_dispatcher,
    ignore_backend_decomps,
    intercepting_guards,
    is_composite,
    is_mutable,
    make_fx,
    name_of,
    pytree,
)

TRACED = (torch.Tensor, *SYMBOLIC)

# The `_foreach_` ops whose op for one tensor has another name.
_PER_TENSOR = {
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
    "norm": "linalg_vector_norm",
}


def definitions(op: OpOverload) -> list[Callable[..., Any]]:
    """Best first: what eager itself runs, then the tables, and for a prim the ATen ops that it stands for."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    found = [
        functools.partial(_for_each, op) if name_of(op).startswith("_foreach_") else None,
        op.decompose if is_composite(op) else None,
        None if is_random else decomposition_table.get(op),
        getattr(op, "impl_aten", None),
    ]
    return [definition for definition in found if definition is not None]


def _for_each(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A `_foreach_` op, one tensor after the other, as eager runs it on the CPU."""
    name = name_of(op).removeprefix("_foreach_")
    function = getattr(torch.ops.aten, _PER_TENSOR.get(name, name))
    results = []
    for at in range(max(len(each) for each in args if isinstance(each, list))):
        operands = [each[at] if isinstance(each, list) else each for each in args]
        if name.startswith("addc") and len(operands) == 4:
            kwargs["value"] = operands.pop()
        results.append(function(*operands, **kwargs))
    return None if is_mutable(op) else results


def fill_diagonal(x: torch.Tensor, fill_value: Any) -> torch.Tensor:
    """PyTorch's own definition fixes the sizes, and needs the strides of a dense tensor."""
    diagonal = x
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    return x


def signature_of(op: OpOverload, operands: Any) -> str:
    """Equal for calls that decompose alike."""
    described = pytree.tree_map_only(torch.Tensor, lambda x: (list(x.shape), x.dtype), operands)
    return f"{op}{described}"


@contextlib.contextmanager
def evaluating(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Ops run on example tensors as they do in a trace."""
    with fake_mode, enable_python_dispatcher(), ignore_backend_decomps(), torch.no_grad():
        yield


def record(definition: Callable[..., Any], operands: Any) -> fx.GraphModule:
    """The ops of a call. Its inputs are the `TRACED` leaves of `operands`, an (args, kwargs) pair."""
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

    return make_fx(call)(*_fresh(leaves))


def trace(definition: Callable[..., Any], operands: Any, fake_mode: FakeTensorMode) -> fx.GraphModule:
    """What `record` gives, as a pure graph."""
    try:
        with (
            evaluating(fake_mode),
            intercepting_guards(fake_mode.shape_env, decides_layout),
            torch.autocast("cpu", enabled=False),
        ):
            module = record(definition, operands)
            if any(is_mutable(node.target) for node in module.graph.nodes):
                pure = torch.func.functionalize(_without_prims(module))
                module = make_fx(pure)(*_fresh(pytree.tree_leaves(operands)))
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
