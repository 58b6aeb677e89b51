from __future__ import annotations

from collections import defaultdict

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, same_data
from devir.dialect.graph import Graph
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.ops.linear import Matmul
from devir.dialect.types import TensorType
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights


class SharePackedWeights(Pass, name="share-packed-weights"):
    """Lets a gather read its table from the weight of a matmul that is its transpose, packed or not.

    A language model's embedding is often its output matrix too, and is then stored once. The table becomes
    views of the panels, so this comes after the last `--simplify`, which would fold them.
    """

    def run(self, module: Module) -> None:
        super().run(module)
        drop_unused_weights(module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        graph = Graph(function)
        builder, nodes = OpBuilder(graph, module.weights), graph.nodes()
        packed: dict[TensorType, list[Array]] = defaultdict(list)  # by the type of the transposed matrix
        for node in nodes:
            rank = {Matmul: 2, PackedMatmul: 3}.get(type(node.op))  # A plain matrix is one panel.
            if rank and _is_weight(panels := builder.wrap(node.inputs[1]), rank):
                packed[panels.type.with_shape((node.type.shape[-1], panels.shape[-2]))].append(panels)
        for node in nodes:
            if not isinstance(node.op, Gather) or not _is_weight(table := builder.wrap(node.inputs[0]), 2):
                continue
            for panels in packed.get(table.type, ()):
                if _holds(builder.data_of(panels.value), builder.data_of(table.value)):
                    builder.move_to(node)
                    own = builder.emit(graph.node(panels.value).op)  # type: ignore[union-attr]
                    rows = own.transpose(-2, -1).reshape(-1, table.shape[1]).narrow(0, 0, table.shape[0])
                    node.operation.operands[0] = rows.value
                    break
        builder.finish()


def _is_weight(array: Array, rank: int) -> bool:
    node = array.builder.graph.node(array.value)
    return node is not None and isinstance(node.op, Weight) and array.rank == rank


def _holds(panels: Data | None, table: Data | None) -> bool:
    assert panels is not None and table is not None
    panels, width = panels.reshape(-1, *panels.shape[-2:]), panels.shape[-1]
    rows = (table[start : start + width] for start in range(0, len(table), width))
    return all(same_data(panel.T[: len(part)], part) for panel, part in zip(panels, rows, strict=False))
