from __future__ import annotations

from collections import defaultdict

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data, same_data
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.internal import PackedMatmul, PairedMatmul
from devir.dialect.ops.linear import Matmul
from devir.dialect.symbolic.sizes import Size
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
        products: dict[tuple[Size, ...], list[Node]] = defaultdict(list)  # by the transposed matrix's shape
        for node in nodes:
            rank = 3 if isinstance(node.op, PackedMatmul) else 2  # A plain matrix is one panel.
            if isinstance(node.op, Matmul | PackedMatmul) and _is_weight(
                panels := builder.wrap(node.inputs[1]), rank
            ):
                products[node.type.shape[-1], panels.shape[-2]].append(node)
        for node in nodes:
            if not isinstance(node.op, Gather) or not _is_weight(table := builder.wrap(node.inputs[0]), 2):
                continue
            for product in products.get(table.shape, ()):
                panels, together = builder.wrap(product.inputs[1]), 1 + isinstance(product.op, PairedMatmul)
                interleaved = (-1, panels.type.extents[-2] // together, panels.type.extents[-1], together)
                if panels.device == table.device and _holds(
                    builder.data_of(panels.value), interleaved, builder.data_of(table.value)
                ):
                    builder.move_to(node)
                    own = builder.emit(graph.node(panels.value).op)  # type: ignore[union-attr]
                    own = own.reshape(interleaved).transpose(1, 2) if together > 1 else own.transpose(-2, -1)
                    node.operation.operands[0] = (
                        own.reshape(-1, table.shape[1]).narrow(0, 0, table.shape[0]).value
                    )
                    break
        builder.finish()


def _is_weight(array: Array, rank: int) -> bool:
    node = array.builder.graph.node(array.value)
    return node is not None and isinstance(node.op, Weight) and array.rank == rank


def _holds(panels: Data | None, interleaved: tuple[int, ...], table: Data | None) -> bool:
    """`interleaved` is the shape `[panels, steps, width, elements of a step]`."""
    assert panels is not None and table is not None
    width = panels.shape[-1]
    columns = (panel.swapaxes(0, 1).reshape(width, -1) for panel in panels.reshape(interleaved))
    rows = (table[start : start + width] for start in range(0, len(table), width))
    return all(same_data(own[: len(part)], part) for own, part in zip(columns, rows, strict=False))
