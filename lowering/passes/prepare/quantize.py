from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import field

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, convert
from devir.dialect.diagnostics import module_path_of
from devir.dialect.graph import Graph
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.placement.request import check_paths, paths_of, prefixes
from devir.lowering.quantization.request import NONE, PRECISIONS, parse_precisions
from devir.lowering.quantization.rounding import format_for, rounded
from devir.lowering.quantization.uses import Use, use_of
from devir.runtime.dtypes import DType


class Quantize(Pass, name="quantize"):
    """Narrows the weights of matmuls, convolutions and gathers. Run `--simplify` first, to fold transposes.

    Each entry of `precisions` is `path=precision`, with bf16, int8, int4 or none, and the longest path that
    covers an op's submodule wins. A path may also name a weight. A weight with several uses is stored once,
    at the widest of their precisions.
    """

    precisions: Mapping[str, str] = field(default_factory=dict)

    def run(self, module: Module) -> None:
        known = {path for function in module.functions() for path in paths_of(function)}
        check_paths("quantize", parse_precisions(self.precisions), known, "a single precision")
        builders = [OpBuilder(Graph(function), module.weights) for function in module.functions()]
        found = (use_of(builder, node) for builder in builders for node in builder.graph.nodes())
        uses = list(filter(None, found))
        wanted = defaultdict(list)
        for use in uses:
            wanted[use.origin].append(self._precision(use))
        narrowing = _Narrowing()
        for use in uses:
            use.builder.move_to(use.node)
            if (result := narrowing.of(use, min(wanted[use.origin], key=PRECISIONS.index))) is not None:
                use.builder.replace(use.node, result.cast(use.node.type.dtype))
        for builder in builders:
            builder.finish()
        drop_unused_weights(module)

    def _precision(self, use: Use) -> str:
        own = use.origin, module_path_of(use.node.location)
        path = next((path for path in (own[0], *prefixes(own[1])) if path in self.precisions), None)
        precision = NONE if path is None else self.precisions[path]
        if precision in ("int8", "int4") and not use.takes_integers:
            return "bf16"
        return (
            "int8" if precision == "int4" and use.is_sensitive and not (path and path in own) else precision
        )


class _Narrowing:
    """Rounds each weight once, and casts each input once, so that products which share it can be merged."""

    def __init__(self) -> None:
        self._weights: dict[tuple[type[Use], int, str], Data | None] = {}
        self._inputs: dict[Hashable, Array] = {}

    def of(self, use: Use, precision: str) -> Array | None:
        if precision == NONE or (precision == "bf16" and use.data.itemsize <= 2):
            return None
        form = None if precision == "bf16" else format_for(int(precision[-1]), use.rows.shape[-1])
        if (key := (type(use), use.position, use.key)) not in self._weights:
            self._weights[key] = rounded(use.rows, form) if form else convert(use.data, DType.bfloat16)
        if (data := self._weights[key]) is None:
            return None
        builder = use.builder
        original, x = (builder.wrap(use.node.inputs[at]) for at in (use.position, 1 - use.position))
        with builder.on(original.device):
            weight = builder.constant(data, f"{use.origin}#{precision}")
        if form is None:
            return use.with_bfloat16(self._cast(x, DType.bfloat16) if use.multiplies else x, weight)
        return use.with_blocks(self._cast(x, DType.float32) if x.dtype is DType.float64 else x, weight, form)

    def _cast(self, x: Array, dtype: DType) -> Array:
        if (key := (x.value, dtype, x.builder.device)) not in self._inputs:
            self._inputs[key] = x.cast(dtype)
        return self._inputs[key]
