from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import weight_origin
from devir.dialect.definition.op import Role
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.quantized.weights import QuantizedMatmul
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.fusion.dominators import PostDominators
from devir.lowering.simplify.merging import Joins, merge


class MergeProducts(Pass, name="merge-products"):
    """Makes one matmul of neighbouring ones that multiply the same input by weights, as Q, K and V do.

    The weights are joined side by side, and so are the biases and scales after them. Each result becomes a
    slice. Matmuls stay apart if a weight would then be stored twice, or one would lose its epilogue.
    """

    def run(self, module: Module) -> None:
        builders = [OpBuilder(Graph(function), module.weights) for function in module.functions()]
        dominators = {builder: PostDominators(builder.graph) for builder in builders}
        # Runs with the same weights are merged all together, or not at all.
        alike: dict[tuple[Hashable, ...], list[tuple[OpBuilder, list[Node]]]] = defaultdict(list)
        uses: Counter[Hashable] = Counter()
        for builder in builders:
            graph = builder.graph
            uses.update(_origin(graph, value) for node in graph.nodes() for value in node.inputs)
            for run in _runs(builder):
                alike[tuple(_origin(graph, node.inputs[1]) for node in run)].append((builder, run))
        replacements = []
        for origins, runs in alike.items():
            if len(origins) > 1 and all(uses[each] == len(runs) * origins.count(each) for each in origins):
                joins = Joins()
                if all(merged := [merge(builder, run, dominators[builder], joins) for builder, run in runs]):
                    replacements += merged
                    module.weights.move(joins.parts)
        for node, part in itertools.chain(*replacements):
            part.builder.replace(node, part)
        for builder in builders:
            builder.finish()
        drop_unused_weights(module)


def _origin(graph: Graph, value: ir.Value) -> Hashable:
    """For a weight, the name of the one that it was folded from, as a tied table's transpose is."""
    node = graph.node(value)
    return weight_origin(node.op.key) if node and isinstance(node.op, Weight) else value


def _runs(builder: OpBuilder) -> list[list[Node]]:
    """The matmuls of one input by constant matrices, with no other anchor between them.

    Merging those that are further apart would keep their results in memory for long.
    """
    graph, runs, previous = builder.graph, list[list[Node]](), None
    for node in graph.nodes():
        is_product = isinstance(node.op, Matmul | QuantizedMatmul)
        if is_product and (matrix := builder.data_of(node.inputs[1])) is not None:
            devices = {graph.type_of(value).device for value in (*node.inputs, node.result)}
            is_plain = matrix.ndim == 2 and matrix.size and len(devices) == 1 and node.type.dtype.is_float
            if is_plain and (node.inputs[0], node.op) != previous:
                runs.append([])
            previous = (node.inputs[0], node.op) if is_plain else None
            if is_plain:
                runs[-1].append(node)
        elif node.op.role is Role.ANCHOR:
            previous = None
    return runs
