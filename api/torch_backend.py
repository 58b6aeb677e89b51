"""`torch.compile(model, backend="devir")`, which PyTorch finds through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devir.compiler import compile
from devir.frontend.dynamo.segment import Compiler
from devir.frontend.dynamo.tracing import compile_graph
from devir.runtime.errors import ArgumentError

_OPTIONS = ("device", "pack_weights", "target", "threads")


def backend(
    graph: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode is not None:
        raise ArgumentError(f"mode={mode!r} is for Inductor; leave it out, and give devir options= instead")
    passed = dict(options or {})
    for name in passed:
        if name not in _OPTIONS:
            raise ArgumentError(f"there is no option {name!r}; the options are {', '.join(_OPTIONS)}")
    packs = passed.pop("pack_weights", True)
    if not isinstance(packs, bool):
        raise ArgumentError(f"pack_weights={packs!r} is not valid; use True or False")
    compiler = Compiler(functools.partial(compile, **passed), passed.get("device") is not None, packs)
    return compile_graph(graph, inputs, compiler)
