"""`torch.compile(model, backend="devir")`, which PyTorch finds through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import devir
from devir.frontend.dynamo.cache.lookup import cached
from devir.frontend.dynamo.fallback import raising
from devir.runtime.cpu.threads import thread_count
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError, Error

_OPTIONS = ("device", "gpu_target", "pack_weights", "quantize", "target", "threads")


def backend(
    graph: Any,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`mode` and `name` are `torch.compile`'s own arguments, and change nothing here."""
    options = dict(options or {})
    try:
        return cached(graph, inputs, options, functools.partial(_compile, graph, options))
    except Error as error:
        return raising(error)


def _compile(graph: Any, options: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
    # These take longer to import than a graph takes to load from the cache.
    from devir.ext.plugins import load_entry_points
    from devir.frontend.dynamo.segment import Compiler
    from devir.frontend.dynamo.tracing import compile_graph
    from devir.lowering.backends.cpu.target import named_target
    from devir.lowering.backends.cuda.target import named_architecture
    from devir.lowering.placement.request import AUTO
    from devir.lowering.quantization.request import parse_precisions

    # A bad option is refused first, since a graph that fails to compile runs in PyTorch.
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentError(f"there is no option {name!r}; the options are {', '.join(_OPTIONS)}")
    passed = dict(options)
    packs, device, target = passed.pop("pack_weights", True), passed.get("device"), passed.get("target")
    if not isinstance(packs, bool):
        raise ArgumentError(f"pack_weights={packs!r} is not valid; use True or False")
    if isinstance(quantize := passed.get("quantize"), Mapping):
        raise ArgumentError(
            "torch.compile's graphs have no submodule paths; give quantize one precision, "
            "and compile submodules apart or use devir.compile"
        )
    if parse_precisions(quantize) and not packs:
        raise ArgumentError("quantize needs the weights to be packed; leave out pack_weights=False")
    thread_count(passed.get("threads"))
    if target is not None:
        named_target(target)
    if (gpu_target := passed.get("gpu_target")) is not None:
        named_architecture(gpu_target)
    if device not in (None, AUTO):
        Device.of(device)
    load_entry_points()
    return compile_graph(
        graph, inputs, Compiler(functools.partial(devir.compile, **passed), device is not None, packs)
    )
