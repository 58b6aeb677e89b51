"""Rewrites ATen's `mul.Tensor` to a multiplication of two tensors."""

from __future__ import annotations

from devir.dialect.mlir import func, ir, rewrite
from devir.dialect.module import Module
from devir.dialect.types import TensorType, from_mlir, is_tensor, to_mlir
from devir.lowering.framework.passes import Pass


class ReplaceMulTensorWithMulAndFull(Pass, name="replace-mul-tensor-with-mul-and-full"):
    """Turns each `devir.mul_tensor` into a `devir.mul`, and its scalar operand into a `devir.full`.

    The `full` has rank 0 and sits on the op's device. Its element type is the compute type of the result:
    the result's own, but `f32` for `f16` and `bf16`. So the scalar is neither truncated nor rounded twice,
    and the product equals eager PyTorch's bit for bit.

    ```mlir
    %0 = "devir.mul_tensor"(%x, %s) : (tensor<4xf16>, f64) -> tensor<4xf16>
    ```

    becomes

    ```mlir
    %f = "devir.full"(%s) : (f64) -> tensor<f32>
    %0 = "devir.mul"(%x, %f) : (tensor<4xf16>, tensor<f32>) -> tensor<4xf16>
    ```
    """

    stable = True

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        patterns = rewrite.RewritePatternSet()
        patterns.add("devir.mul_tensor", _replace)
        rewrite.walk_and_apply_patterns(function, patterns.freeze())


def _replace(product: ir.OpView, rewriter: rewrite.PatternRewriter) -> None:
    result = from_mlir(product.result.type)
    filled = to_mlir(TensorType((), result.dtype.compute, result.device))
    with rewriter.ip, product.location:
        factors = [
            operand if is_tensor(operand) else ir.Operation.create("devir.full", [filled], [operand]).result
            for operand in product.operands
        ]
        attributes = {name: product.attributes[name] for name in product.attributes}
        mul = ir.Operation.create("devir.mul", [product.result.type], factors, attributes)
    rewriter.replace_op(product, mul)
