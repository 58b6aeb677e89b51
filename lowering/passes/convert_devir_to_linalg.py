from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Composite
from devir.dialect.diagnostics import CompileError
from devir.dialect.function.state import states_of
from devir.dialect.graph import Node
from devir.dialect.module import Module
from devir.lowering.framework.manager import run_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import inputs_of, rewrite_nodes
from devir.lowering.linalg.function import convert_function
from devir.lowering.passes.normalize.inline_calls import InlineCalls
from devir.lowering.passes.normalize.replace_mul_tensor_with_mul_and_full import (
    ReplaceMulTensorWithMulAndFull,
)
from devir.lowering.passes.normalize.resolve_sizes import ResolveSizes
from devir.lowering.passes.normalize.unfuse import Unfuse


class ConvertDevirToLinalg(Pass, name="convert-devir-to-linalg"):
    """Rewrites each function in upstream dialects alone, for [the rest of MLIR](../guide/upstream.md).

    A device moves from the tensor's type to the attribute `placement.device`, and a `devir.copy` becomes a
    `linalg.copy` that also has `placement.source`. Weights become constants, and whatever a call would check
    becomes a `cf.assert`. An op that cannot be converted is an error.

    ```mlir
    %0 = "devir.copy"(%x) : (!host) -> !gpu
    ```

    becomes

    ```mlir
    %e = tensor.empty() {placement.device = "cuda:0"} : tensor<4xf32>
    %0 = linalg.copy {placement.device = "cuda:0", placement.source = "cpu"}
        ins(%x : tensor<4xf32>) outs(%e : tensor<4xf32>) -> tensor<4xf32>
    ```
    """

    stable = True

    def run(self, module: Module) -> None:
        for function in module.functions():
            if len(function.body.blocks) != 1:
                raise CompileError.at(
                    function.location, "cannot convert a function with branches; use devir.where"
                )
        run_passes(module, [InlineCalls(), Unfuse(), ReplaceMulTensorWithMulAndFull(), ResolveSizes()])
        states = {key for function in module.functions() for key in states_of(function).values() if key}
        for function in module.functions():
            rewrite_nodes(function, module, _decompose)
            convert_function(function, module)
        module.weights.keep_only(states)


def _decompose(builder: OpBuilder, node: Node) -> Array | None:
    if not isinstance(node.op, Composite):
        return None
    return node.op.decompose(*inputs_of(builder, node)).cast(node.type.dtype)
