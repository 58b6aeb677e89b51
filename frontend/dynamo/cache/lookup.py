"""Finds a graph on disk, or compiles it and leaves it there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from devir.frontend.dynamo.cache import entry as entries
from devir.frontend.dynamo.cache.key import can_be_kept, description
from devir.frontend.dynamo.calls import Inference
from devir.frontend.dynamo.fallback import Function
from devir.frontend.dynamo.inputs import examples_of, weights_among
from devir.frontend.torch_internals import unset_fake_temporarily
from devir.runtime.cache import Folder, key_of

DEFAULT_SIZE = "4GiB"
# Of one graph, which differ in the guards that compiling has added.
MOST_VARIANTS = 8

# Compiles the graph for these inputs.
Compile = Callable[[Sequence[Any]], Inference | Function]


class _WeightsChanged(Exception):
    pass


def cached(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any], compile: Compile
) -> Function:
    """Whatever goes wrong with the cache costs only time, since the graph is then compiled."""
    folder, key = Folder.named("graphs", DEFAULT_SIZE), None
    with unset_fake_temporarily(), contextlib.suppress(Exception):
        if folder and can_be_kept(module, inputs, options):
            key, graph = _look_up(folder, module, inputs, options)
            if graph is not None:
                return _until_weights_change(Inference(graph, module, is_whole=True), compile)
    compiled = compile(inputs)
    if folder and key and isinstance(compiled, Inference) and compiled.is_whole:
        with unset_fake_temporarily(), contextlib.suppress(Exception):
            sizes = _sizes(module)
            guards = sizes[0].node.shape_env.produce_guards_expression(sizes) if sizes else None
            entries.store(folder, key, compiled.compiled, guards)
    return _function(compiled)


def _look_up(
    folder: Folder, module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]
) -> tuple[bytes, fx.GraphModule | None]:
    """The key of the variant for these inputs, and its graph if that is on disk."""
    weights = weights_among(module, inputs) if options.get("pack_weights", True) else {}
    text, sizes = description(module, inputs, weights, options), _sizes(module)
    for variant in range(MOST_VARIANTS):
        key = key_of(text, str(variant))
        if (entry := entries.find(folder, key)) is None:
            break
        if _hold(entry.guards, sizes, [size.node.hint for size in sizes]):
            if (graph := entries.rebuilt(folder, entry, inputs, _refuse_to_build)) is not None:
                _hold(entry.guards, sizes, sizes)  # Dynamo now checks them on every call.
            return key, graph
    return key, None


def _sizes(module: fx.GraphModule) -> list[torch.SymInt]:
    return [each for each in examples_of(module) if isinstance(each, torch.SymInt)]


def _hold(guards: str | None, sizes: Sequence[torch.SymInt], values: Sequence[Any]) -> bool:
    return not guards or bool(sizes[0].node.shape_env.evaluate_guards_expression(guards, values))


def _function(compiled: Inference | Function) -> Function:
    return torch.compiler.disable(compiled.run) if isinstance(compiled, Inference) else compiled


def _refuse_to_build(weights: Mapping[int, Any]) -> NoReturn:
    raise _WeightsChanged


def _until_weights_change(loaded: Inference, compile: Compile) -> Function:
    """A stored program cannot pack other weights, so the graph is then compiled after all."""
    current: Function = loaded.run

    def run(*inputs: Any) -> Any:
        nonlocal current
        with contextlib.suppress(_WeightsChanged):
            return current(*inputs)
        current = _function(compile(inputs))
        return current(*inputs)

    return torch.compiler.disable(run)
