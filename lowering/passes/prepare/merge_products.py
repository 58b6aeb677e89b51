from __future__ import annotations

from collections import defaultdict

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Role
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.linear import Matmul
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.fusion.dominators import PostDominators
from devir.lowering.simplify.merging import merge


class MergeProducts(Pass, name="merge-products"):
    """Makes one matmul of neighbouring ones that multiply the same input by weights, as Q, K and V do.

    The weights are joined side by side, and so are the biases and scales after them. Each result becomes a
    slice. Matmuls stay apart if a weight would then be stored twice, or one would lose its epilogue.
    """

    def run(self, module: Module) -> None:
        builders = [OpBuilder(Graph(function), module.weights) for function in module.functions()]
        found = [(builder, run) for builder in builders for run in _runs(builder) if len(run) > 1]
        shared = _used_otherwise(
            [builder.graph for builder in builders], [(b.graph, run) for b, run in found]
        )
        dominators = {builder: PostDominators(builder.graph) for builder in builders}
        replacements = [
            replacement
            for builder, run in found
            if shared.isdisjoint(_keys(builder.graph, run))
            for replacement in merge(builder, run, dominators[builder])
        ]
        for node, part in replacements:
            part.builder.replace(node, part)
        for builder in builders:
            builder.finish()
        drop_unused_weights(module)


def _runs(builder: OpBuilder) -> list[list[Node]]:
    """The matmuls of one input by constant matrices, with no other anchor between them.

    Merging those that are further apart would keep their results in memory for long.
    """
    graph, runs, previous = builder.graph, list[list[Node]](), None
    for node in graph.nodes():
        if isinstance(node.op, Matmul) and (matrix := builder.data_of(node.inputs[1])) is not None:
            devices = {graph.type_of(value).device for value in (*node.inputs, node.result)}
            is_plain = matrix.ndim == 2 and matrix.size and len(devices) == 1 and node.type.dtype.is_float
            if is_plain and (previous is None or node.inputs[0] != previous):
                runs.append([])
            previous = node.inputs[0] if is_plain else None
            if is_plain:
                runs[-1].append(node)
        elif node.op.role is Role.ANCHOR:
            previous = None
    return runs


def _keys(graph: Graph, run: list[Node]) -> tuple[str, ...]:
    sources = (graph.node(node.inputs[1]) for node in run)
    return tuple(source.op.key for source in sources if source and isinstance(source.op, Weight))


def _used_otherwise(graphs: list[Graph], runs: list[tuple[Graph, list[Node]]]) -> set[str]:
    """The weights that are not just read by one kind of run. A table counts as reading its transpose."""
    kinds = {node.operation: keys for graph, run in runs for keys in [_keys(graph, run)] for node in run}
    uses: dict[str, set[tuple[str, ...] | None]] = defaultdict(set)
    tables = set()
    for graph in graphs:
        for node in graph.nodes():
            for position, source in enumerate(map(graph.node, node.inputs)):
                if source and isinstance(source.op, Weight):
                    uses[source.op.key].add(kinds.get(node.operation) if position else None)
                    if isinstance(node.op, Gather):
                        tables.add(source.op.key.partition("#")[0])
    return {
        key
        for key, found in uses.items()
        if None in found or len(found) > 1 or key.partition("#")[0] in tables
    } | {key for keys in kinds.values() for key in keys if keys.count(key) > 1}
