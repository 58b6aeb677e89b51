from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.backends.interface import backend_of
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import rewrite_nodes
from devir.lowering.simplify.attention import as_attention
from devir.lowering.simplify.head_groups import with_grouped_heads


class RecognizeAttention(Pass, name="recognize-attention"):
    """Makes one op of `softmax(q @ k^T * scale + mask) @ v`, so that the scores are never stored.

    It looks through casts and reshapes, and takes up to two masks, which are added or chosen by `where`. The
    ops stay as they are if anything else reads the scores or the probabilities.

    Heads whose keys and values are repeats of each other become a group, which reads them once.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, _recognize)


def _recognize(builder: OpBuilder, node: Node) -> Array | None:
    found = as_attention(builder, node)
    if found is not None and backend_of(node).handles(builder.graph, builder.made[-1]):
        return found
    return with_grouped_heads(builder, node)
