"""The dot-product instructions. Each adds to every 32-bit lane the products of the narrow elements in it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

from devir.lowering.backends.cpu.target import Target
from devir.lowering.codegen.value import Value, emit, vector_type
from devir.runtime.dtypes import DType


@dataclass(frozen=True)
class Dot:
    """`operand` is the input's dtype. Against bytes, the weight's are unsigned unless `signs_weights`."""

    operand: DType
    feature: str
    vector_bytes: int
    intrinsic: str
    # The type of the elements that the intrinsic is declared with.
    element: str
    signs_weights: bool = False

    # Whether it adds each two neighbouring products in an int16, which they must therefore fit.
    saturates = False

    def add(self, total: Value, *factors: tuple[Value, Value]) -> Value:
        """Each of `factors` is weights and inputs, as int32 words."""
        for weights, inputs in factors:
            total = self._call(total.dtype, total, *self._operands(weights, inputs))
        return total

    def _operands(self, weights: Value, inputs: Value) -> list[Value]:
        operands = [_as(each, self.element) for each in (weights, inputs)]
        # x86 multiplies unsigned bytes by signed ones, in that order.
        return operands[::-1] if self.signs_weights else operands

    def _call(self, result: DType, *operands: Value) -> Value:
        width = self.vector_bytes // result.itemsize
        return operands[0].code.call(self.intrinsic, *operands, result=result, width=width)


class _SaturatingDot(Dot):
    """What x86 has without VNNI. The products of all `factors` must fit an int16 together."""

    saturates = True

    def add(self, total: Value, *factors: tuple[Value, Value]) -> Value:
        products = (self._call(DType.int16, *self._operands(*each)) for each in factors)
        pairs = functools.reduce(operator.add, products)
        widen, ones = _WIDENING_SUMS[self.vector_bytes], pairs.like(1).spread(pairs.width)
        return total + total.code.call(widen, pairs, ones, result=DType.int32, width=total.width)


def _as(words: Value, element: str) -> Value:
    lanes = words.width * 32 // int(element.lstrip("bfi"))
    bits = emit("llvm.bitcast", vector_type(element, lanes), words.value)
    return Value(words.code, bits, words.dtype, words.width)


_WIDENING_SUMS = {
    64: "llvm.x86.avx512.pmaddw.d.512",
    32: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.sse2.pmadd.wd",
}
# The best comes first.
_X86_BYTE_DOTS = (
    Dot(DType.int8, "avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512", "i8"),
    Dot(DType.int8, "avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256", "i8"),
    _SaturatingDot(DType.int8, "avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512", "i8"),
    _SaturatingDot(DType.int8, "avx2", 32, "llvm.x86.avx2.pmadd.ub.sw", "i8"),
    _SaturatingDot(DType.int8, "sse4.2", 16, "llvm.x86.ssse3.pmadd.ub.sw.128", "i8"),
)
DOTS = (
    Dot(DType.bfloat16, "avx512bf16", 64, "llvm.x86.avx512bf16.dpbf16ps.512", "bf16"),
    Dot(DType.bfloat16, "bf16", 16, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bf16"),
    *_X86_BYTE_DOTS,
    *(replace(dot, operand=DType.uint8, signs_weights=True) for dot in _X86_BYTE_DOTS),
    Dot(DType.int8, "dotprod", 16, "llvm.aarch64.neon.sdot.v4i32.v16i8", "i8", signs_weights=True),
    Dot(DType.uint8, "dotprod", 16, "llvm.aarch64.neon.udot.v4i32.v16i8", "i8"),
)


def dot_for(target: Target, operand: DType) -> Dot | None:
    features = target.features + target.extensions
    usable = (dot for dot in DOTS if dot.feature in features and dot.vector_bytes == target.vector_bytes)
    return next((dot for dot in usable if dot.operand is operand), None)
