"""`torch.compile(model, backend="devir")`, which PyTorch finds through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devir.compiler import compile
from devir.frontend.dynamo.fallback import raising
from devir.frontend.dynamo.segment import Compiler
from devir.frontend.dynamo.tracing import compile_graph
from devir.lowering.backends.cpu.target import named_target
from devir.lowering.placement.request import AUTO
from devir.runtime.cpu.threads import thread_count
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError, Error

_OPTIONS = ("device", "pack_weights", "target", "threads")


def backend(
    graph: Any,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`mode` and `name` are `torch.compile`'s own arguments, and change nothing here."""
    try:
        compiler = _compiler(dict(options or {}))
    except Error as error:
        return raising(error)
    return compile_graph(graph, inputs, compiler)


def _compiler(options: dict[str, Any]) -> Compiler:
    """A bad option is refused here, since a graph that fails to compile would run in PyTorch."""
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentError(f"there is no option {name!r}; the options are {', '.join(_OPTIONS)}")
    packs, device = options.pop("pack_weights", True), options.get("device")
    if not isinstance(packs, bool):
        raise ArgumentError(f"pack_weights={packs!r} is not valid; use True or False")
    thread_count(options.get("threads"))
    if options.get("target") is not None:
        named_target(options["target"])
    if device not in (None, AUTO):
        Device.of(device)
    return Compiler(functools.partial(compile, **options), device is not None, packs)
