"""The dot-product instructions. Each adds to every 32-bit lane the products of the narrow elements in it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from devir.lowering.backends.cpu.target import Target
from devir.lowering.codegen.value import Value, emit, vector_type
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError


@dataclass(frozen=True)
class Dot:
    """For int8, the weight's bytes are unsigned unless `signs_weights`, and the input's are signed."""

    operand: DType
    feature: str
    vector_bytes: int
    intrinsic: str
    # The type of the elements that the intrinsic is declared with.
    element: str
    signs_weights: bool = False

    # The registers that a vector of weights, or of inputs, takes on its way into the instruction.
    parts = 1

    def add(self, total: Value, weights: Value, inputs: Value) -> Value:
        """`weights` and `inputs` are int32 words."""
        return self._call(total.dtype, total, *(_as(each, self.element) for each in (weights, inputs)))

    def _call(self, result: DType, *operands: Value) -> Value:
        return operands[0].code.call(self.intrinsic, *operands, result=result, width=self.vector_bytes // 4)


class _WideningDot(Dot):
    """Multiplies the even and the odd bytes as int16, since x86's product of bytes would saturate."""

    parts = 2

    def add(self, total: Value, weights: Value, inputs: Value) -> Value:
        weights, inputs = (
            Value(each.code, _as(each, self.element).value, DType.int16, 2 * each.width)
            for each in (weights, inputs)
        )
        even = self._call(DType.int32, weights & 0xFF, inputs << 8 >> 8)
        return total + even + self._call(DType.int32, weights >> 8 & 0xFF, inputs >> 8)


def _as(words: Value, element: str) -> Value:
    lanes = words.width * 32 // int(element.lstrip("bfi"))
    bits = emit("llvm.bitcast", vector_type(element, lanes), words.value)
    return Value(words.code, bits, words.dtype, words.width)


# The best comes first.
DOTS = (
    Dot(DType.bfloat16, "avx512bf16", 64, "llvm.x86.avx512bf16.dpbf16ps.512", "bf16"),
    Dot(DType.bfloat16, "bf16", 16, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bf16"),
    Dot(DType.int8, "avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512", "i8"),
    Dot(DType.int8, "avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256", "i8"),
    Dot(DType.int8, "dotprod", 16, "llvm.aarch64.neon.sdot.v4i32.v16i8", "i8", signs_weights=True),
    _WideningDot(DType.int8, "avx512bw", 64, "llvm.x86.avx512.pmaddw.d.512", "i16"),
    _WideningDot(DType.int8, "avx2", 32, "llvm.x86.avx2.pmadd.wd", "i16"),
    _WideningDot(DType.int8, "sse4.2", 16, "llvm.x86.sse2.pmadd.wd", "i16"),
)


def dot_for(target: Target, operand: DType) -> Dot | None:
    features = target.features + target.extensions
    usable = (dot for dot in DOTS if dot.feature in features and dot.vector_bytes == target.vector_bytes)
    return next((dot for dot in usable if dot.operand is operand), None)


def extensions_used(target: Target, functions: Container[str]) -> tuple[str, ...]:
    """What kernels that call these `functions` need beyond the target's level."""
    used = tuple(
        dot.feature for dot in DOTS if dot.intrinsic in functions and dot.feature not in target.features
    )
    if missing := [feature for feature in used if feature not in target.extensions]:
        raise ArgumentError(
            f"these kernels were generated with {', '.join(missing)}, which the target {target.name} lacks; "
            "compile the model, or its IR from before --prepare-layouts"
        )
    return used
