from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import field

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, convert
from devir.dialect.diagnostics import module_path_of
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.placement.request import check_paths, paths_of, prefixes
from devir.lowering.quantization.request import NONE, PRECISIONS, parse_precisions
from devir.lowering.quantization.rounding import format_for, rounded
from devir.lowering.quantization.uses import Use, uses_of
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
        found = (_weight_of(builder, node) for builder in builders for node in builder.graph.nodes())
        uses, siblings, wanted = list(filter(None, found)), defaultdict(list), defaultdict(list)
        for use, _ in uses:
            siblings[use.other.value].append(use)
        for use, key in uses:
            wanted[_origin(key)].append(self._precision(use, _origin(key), siblings[use.other.value]))
        narrowing = _Narrowing()
        for use, key in uses:
            use.builder.move_to(use.node)
            result = narrowing.of(use, key, min(wanted[_origin(key)], key=PRECISIONS.index))
            if result is not None:
                use.builder.replace(use.node, result.cast(use.node.type.dtype))
        for builder in builders:
            builder.finish()
        drop_unused_weights(module)

    def _precision(self, use: Use, weight: str, siblings: list[Use]) -> str:
        submodule = module_path_of(use.node.location)
        path = next((path for path in (weight, *prefixes(submodule)) if path in self.precisions), None)
        precision = NONE if path is None else self.precisions[path]
        if precision in ("int8", "int4") and not use.takes_integers:
            return "bf16"
        is_named = bool(path) and path in (weight, submodule)
        return "int8" if precision == "int4" and use.is_sensitive(siblings) and not is_named else precision


def _weight_of(builder: OpBuilder, node: Node) -> tuple[Use, str] | None:
    """The first use that is of a weight, and that weight's key."""
    for use in uses_of(builder, node):
        if (source := builder.graph.node(use.weight.value)) and isinstance(source.op, Weight):
            return use, source.op.key
    return None


def _origin(key: str) -> str:
    """The model's name for a weight, which its transpose has too."""
    return key.partition("#")[0]


class _Narrowing:
    """Rounds each weight once, and casts each input once, so that products which share it can be merged."""

    def __init__(self) -> None:
        self._weights: dict[tuple[str, int], Data | None] = {}
        self._inputs: dict[Hashable, Array] = {}

    def of(self, use: Use, key: str, precision: str) -> Array | None:
        if precision == NONE or (precision == "bf16" and use.weight.dtype.itemsize == 2):
            return None
        form = None if precision == "bf16" else format_for(int(precision[-1]), use.depth)
        if (key, use.dim) not in self._weights:
            wide = use.builder.data_of(use.weight.value)
            assert wide is not None
            self._weights[key, use.dim] = (
                rounded(use.rows(wide), form) if form else convert(wide, DType.bfloat16)
            )
        if (data := self._weights[key, use.dim]) is None:
            return None
        x, weight = use.other, use.constant(data, f"{_origin(key)}#{precision}")
        if form is None:
            return use.with_bfloat16(self._cast(x, DType.bfloat16) if use.multiplies else x, weight)
        x = self._cast(x, DType.float32) if x.dtype is DType.float64 else x
        return use.with_blocks(x, weight, form, rounds_input=True)

    def _cast(self, x: Array, dtype: DType) -> Array:
        if (key := (x.value, dtype, x.builder.device)) not in self._inputs:
            self._inputs[key] = x.cast(dtype)
        return self._inputs[key]
