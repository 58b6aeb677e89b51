from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Node
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights, rewrite_nodes
from devir.lowering.quantization.recognition import affine_of, blocks_of
from devir.lowering.quantization.uses import uses_of
from devir.runtime.dtypes import DType


class PackQuantizedWeights(Pass, name="pack-quantized-weights"):
    """Lets matmuls, convolutions and gathers read in place the 8-bit weights that the program dequantizes.

    It looks for a cast of the weight, and for scales and zero points that are constant over groups. The
    values stay the same, though they are no longer rounded to a 16-bit dtype. Codes that fit 4 bits take 4.
    """

    def run(self, module: Module) -> None:
        super().run(module)
        drop_unused_weights(module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, _pack)


def _pack(builder: OpBuilder, node: Node) -> Array | None:
    for use in uses_of(builder, node):
        is_possible = use.takes_integers and use.weight.dtype is not DType.float64
        found = affine_of(builder, use.weight.value) if is_possible else None
        if found and (packed := blocks_of(found.moved(use.rows))):
            data, form = packed
            rows = use.constant(data, f"{found.key.partition('#')[0]}#int{form.bits}")
            return use.with_blocks(use.other, rows, form, rounds_input=False).cast(node.type.dtype)
    return None
