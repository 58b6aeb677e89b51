from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.diagnostics import module_path_of
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.placement.request import check_paths, paths_of, prefixes
from devir.lowering.quantization.narrowing import Choice, Narrowing
from devir.lowering.quantization.request import NONE, PRECISIONS, parse_precisions
from devir.lowering.quantization.uses import uses_of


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
        found = (_choice_for(builder, node) for builder in builders for node in builder.graph.nodes())
        choices = list(filter(None, found))
        by_input, by_weight = defaultdict(list), defaultdict(list)
        for choice in choices:
            by_input[choice.use.other.value].append(choice)
            by_weight[choice.origin].append(choice)
        siblings = {choice: by_input[choice.use.other.value] for choice in choices}
        for uses in by_weight.values():
            wanted = (self._precision(each, siblings[each]) for each in uses)
            precision = min(wanted, key=PRECISIONS.index)
            may_equalize = precision in ("int8", "int4") and all(
                each.use.takes_column_scales for each in uses
            )
            for each in uses:
                each.precision, each.may_equalize = precision, may_equalize
        narrowing = Narrowing()
        for choice in choices:
            node = choice.use.node
            choice.use.builder.move_to(node)
            if (result := narrowing.of(choice, siblings[choice])) is not None:
                result.builder.replace(node, result.cast(node.type.dtype))
        for builder in builders:
            builder.finish()
        drop_unused_weights(module)

    def _precision(self, choice: Choice, siblings: list[Choice]) -> str:
        use, submodule = choice.use, module_path_of(choice.use.node.location)
        path = next((path for path in (choice.origin, *prefixes(submodule)) if path in self.precisions), None)
        precision = NONE if path is None else self.precisions[path]
        if precision in ("int8", "int4") and not use.takes_integers:
            return "bf16"
        if precision != "int4" or (path and path in (choice.origin, submodule)):
            return precision
        return "int8" if use.is_sensitive([each.use for each in siblings]) else precision


def _choice_for(builder: OpBuilder, node: Node) -> Choice | None:
    """For the first of its inputs that is a weight."""
    for use in uses_of(builder, node):
        if (source := builder.graph.node(use.weight.value)) and isinstance(source.op, Weight):
            return Choice(use, source.op.key)
    return None
