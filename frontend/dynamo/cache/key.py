"""All that the program for one of Dynamo's graphs depends on, but for the guards that compiling adds."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from devir.frontend import torch_internals as internals
from devir.frontend.dynamo.inputs import are_for_plain_inference, examples_of, share_memory
from devir.frontend.dynamo.weights.watching import Watch, digest_of
from devir.runtime.cpu.features import ARCHITECTURE, host_features

_LIBRARIES = ("torch", "_operator", "math", "builtins")
_TORCH_FOLDER = Path(torch.__file__).parent


def can_be_kept(module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """The key covers neither the user's own functions nor GPUs."""
    return (
        options.get("device") is None
        and are_for_plain_inference(inputs)
        and not internals.function_modes()
        and all(map(_is_covered, module.graph.nodes))
    )


def _is_covered(node: fx.Node) -> bool:
    values = internals.pytree.tree_leaves(node.meta.get("example_value"))
    if any(torch.is_tensor(each) and each.device.type != "cpu" for each in values):
        return False
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    target = getattr(node.target, "overloadpacket", node.target)
    if (module := getattr(target, "__module__", None) or "").startswith("torch._ops."):
        return module == "torch._ops.aten"
    if code := getattr(target, "__code__", None):  # A wrapper may have taken the name of what it wraps.
        return Path(code.co_filename).is_relative_to(_TORCH_FOLDER)
    return module.partition(".")[0] in _LIBRARIES


def description(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    weights: Mapping[int, torch.Tensor],
    options: Mapping[str, Any],
) -> str:
    examples = examples_of(module)
    return repr(
        [
            (
                sys.version,
                torch.__version__,
                ARCHITECTURE,
                sorted(host_features()),
                sorted(map(repr, options.items())),
            ),
            _settings(),
            module.code,
            [node.meta.get("stack_trace") for node in module.graph.nodes],  # Errors name these lines.
            list(map(_metadata, examples)),
            _assumptions(examples),
            share_memory(inputs),
            list(weights),
            {at: digest_of(weights[at]) for at in Watch(weights).positions},
        ]
    )


def _settings() -> tuple[Any, ...]:
    """Those that may change a trace. The choice of attention kernel decides its result's strides."""
    return (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
    )


def _metadata(example: Any) -> Any:
    if not torch.is_tensor(example):
        return example
    layout = tuple(example.shape), example.stride(), example.storage_offset()
    return example.dtype, layout, example.requires_grad, example.is_neg()


def _assumptions(examples: Sequence[Any]) -> Any:
    """What Dynamo has assumed of the sizes, which the compiler relies on."""
    shape_env = next((each.node.shape_env for each in examples if isinstance(each, torch.SymInt)), None)
    if shape_env is None:
        return None
    guards = [guard.expr for guard in shape_env.guards]
    return guards, shape_env.var_to_range, shape_env.replacements
