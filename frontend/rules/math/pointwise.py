"""Rules for pointwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition.op import OPS
from devir.dialect.ops.pointwise import arithmetic
from devir.dialect.ops.pointwise.base import Comparison, Pointwise
from devir.dialect.types import ScalarType, promote
from devir.frontend.rules.registry import RANDOM, Call, Unsupported, is_number, rule
from devir.runtime.dtypes import DType

# For 16-bit results, eager reads their rank-0 right operand at full precision.
_SCALING = (arithmetic.Mul, arithmetic.Div, arithmetic.FloorDivide, arithmetic.TruncDivide)


def _apply(call: Call, op: Pointwise, *operands: Operand) -> Array:
    """`op` as eager runs it: operands are first cast to the result's, where that matters."""
    dtype, first = call.dtype, operands[0]
    types = [x.type if isinstance(x, Array) else _scalar_type(x) for x in operands]
    if not any(isinstance(x, Array) for x in operands):
        return _apply(call, op, call.converted(first), *operands[1:])
    if dtype is dtype.compute and promote(types) is dtype:
        return call.builder.pointwise(op, *operands)
    if isinstance(op, _SCALING) and dtype is not dtype.compute and not types[1].rank:
        return call.builder.pointwise(op, call.converted(first), operands[1]).cast(dtype)
    return call.builder.pointwise(op, *map(call.converted, operands))


def _scalar_type(number: Operand) -> ScalarType:
    return ScalarType((), DType.of(type(number)) if isinstance(number, bool | float) else DType.int64)


def _direct(op: Pointwise) -> Callable[..., Array]:
    return lambda call, *operands: _apply(call, op, *operands)


def _comparison(op: Pointwise) -> Callable[..., Array]:
    return lambda call, a, b: call.builder.pointwise(op, a, b)


# A pointwise op of the dialect means the same as ATen's op of that name, unless a rule below says otherwise.
for _declaration in OPS.values():
    if issubclass(_declaration, Pointwise) and hasattr(torch.ops.aten, _declaration.name):
        _make = _comparison if issubclass(_declaration, Comparison) else _direct
        rule(_declaration.name)(_make(_declaration()))

rule("mul", "multiply")(_direct(arithmetic.MulTensor()))
rule("true_divide")(_direct(arithmetic.Div()))
rule("__and__")(_direct(arithmetic.BitwiseAnd()))
rule("__or__")(_direct(arithmetic.BitwiseOr()))
rule("__xor__")(_direct(arithmetic.BitwiseXor()))
rule("bitwise_left_shift", "__lshift__")(_direct(arithmetic.ShiftLeft()))
rule("bitwise_right_shift", "__rshift__")(_direct(arithmetic.ShiftRight()))
rule("max.other", "clamp_min")(_direct(arithmetic.Maximum()))
rule("min.other", "clamp_max")(_direct(arithmetic.Minimum()))


def _scaled(op: Pointwise, call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Array:
    if is_number(alpha, 1):
        return _apply(call, op, a, b)
    a, b, alpha = map(call.widened, (a, b, alpha))
    return call.builder.pointwise(op, a, b * alpha).cast(call.dtype)


rule("add")(functools.partial(_scaled, arithmetic.Add()))
rule("sub")(functools.partial(_scaled, arithmetic.Sub()))


@rule("rsub")
def rsub(call: Call, a: Array, b: Operand, alpha: Operand) -> Array:
    return _scaled(arithmetic.Sub(), call, b, a, alpha)


@rule("div")
def div(call: Call, a: Operand, b: Operand, rounding: str | None = None) -> Array:
    if rounding == "trunc" and call.dtype.is_float and isinstance(b, Array) and b.type.numel != 1:
        # Eager rounds a 16-bit quotient before it cuts it, unless there is only one divisor.
        return div(call, a, b).trunc()
    ops = {None: arithmetic.Div(), "floor": arithmetic.FloorDivide(), "trunc": arithmetic.TruncDivide()}
    return _apply(call, ops[rounding], a, b)


@rule("reciprocal")
def reciprocal(call: Call, x: Array) -> Array:
    return 1 / x.cast(call.dtype)


@rule("pow.Tensor_Scalar")
def power(call: Call, x: Array, exponent: Operand) -> Array:
    """Eager takes a square root for these, which differs from `pow` at -0.0 and -inf."""
    if is_number(exponent, 0.5):
        return call.converted(x).sqrt()
    return (
        call.converted(x).rsqrt()
        if is_number(exponent, -0.5)
        else _apply(call, arithmetic.Pow(), x, exponent)
    )


@rule("square")
def square(call: Call, x: Array) -> Array:
    return _apply(call, arithmetic.Pow(), x, 2)


@rule("round.decimals")
def round_to_decimals(call: Call, x: Array, decimals: int) -> Array:
    wide, scale = call.widened(x), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).cast(
        call.dtype
    )


@rule("gelu")
def gelu(call: Call, x: Array, approximate: str) -> Array:
    return x.gelu(approximate=approximate == "tanh")


@rule("silu")
def silu(call: Call, x: Array) -> Array:
    wide = call.widened(x)
    return (wide / (1 + (-wide).exp())).cast(call.dtype)


@rule("clamp", "clip", "hardtanh")
def clamp(call: Call, x: Array, low: Operand | None, high: Operand | None) -> Array:
    x = x.cast(call.dtype)
    for op, bound in ((arithmetic.Maximum(), low), (arithmetic.Minimum(), high)):
        if bound is not None:
            x = call.builder.pointwise(op, x, call.converted(bound))
    return x


def _ignoring_nan(op: Pointwise) -> Callable[..., Array]:
    def choose(call: Call, a: Array, b: Array) -> Array:
        a, b = call.converted(a), call.converted(b)
        return call.builder.where(
            a.ne(a), b, call.builder.where(b.ne(b), a, call.builder.pointwise(op, a, b))
        )

    return choose


rule("fmax")(_ignoring_nan(arithmetic.Maximum()))
rule("fmin")(_ignoring_nan(arithmetic.Minimum()))


@rule("sign", "sgn")
def sign(call: Call, x: Array) -> Array:
    return x if x.dtype is DType.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@rule("signbit")
def signbit(call: Call, x: Array) -> Array:
    return (call.builder.full((), 1, x.dtype).copysign(x) if x.dtype.is_float else x) < 0


@rule("angle")
def angle(call: Call, x: Array) -> Array:
    return call.builder.where(x.ne(x), math.nan, (x < 0).cast(call.dtype) * math.pi)


@rule("hypot")
def hypot(call: Call, a: Array, b: Array) -> Array:
    return a.cast(call.dtype).hypot(b.cast(call.dtype))


@rule("nextafter")
def nextafter(call: Call, a: Array, b: Array) -> Array:
    a, b, where = call.converted(a), call.converted(b), call.builder.where
    bits = a.bitcast(dtype=DType[f"int{8 * a.dtype.itemsize}"])
    moved = where(a.eq(0) | (a < b).eq(a > 0), bits + 1, bits - 1).bitcast(dtype=a.dtype)
    return where(a.eq(b) | b.ne(b), b, where(a.ne(a), a, where(a.eq(0), moved.copysign(b), moved)))


@rule("where")
def where(call: Call, condition: Array, a: Operand, b: Operand) -> Array:
    return call.builder.where(condition.cast(DType.bool), call.converted(a), call.converted(b))


@rule("masked_fill")
def masked_fill(call: Call, x: Array, mask: Array, value: Operand) -> Array:
    return where(call, mask, value, x)


def _logical(op: Pointwise) -> Callable[..., Array]:
    return lambda call, *xs: call.builder.pointwise(op, *(x.cast(DType.bool) for x in xs)).cast(call.dtype)


rule("logical_and")(_logical(arithmetic.BitwiseAnd()))
rule("logical_or")(_logical(arithmetic.BitwiseOr()))
rule("logical_xor")(_logical(arithmetic.BitwiseXor()))
rule("logical_not")(_logical(arithmetic.BitwiseNot()))


@rule("isnan")
def isnan(call: Call, x: Array) -> Array:
    return x.ne(x)


@rule("isinf")
def isinf(call: Call, x: Array) -> Array:
    return abs(x).eq(math.inf) if x.dtype.is_float else call.filled(x.shape, False)


@rule("to", "_to_copy", "type_as")
def convert(call: Call, x: Array, *_: Any) -> Array:
    return x.cast(call.dtype)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(call: Call, x: Array, probability: float, is_training: bool) -> Array:
    if is_training and probability:
        raise Unsupported(RANDOM)
    return x


@rule("native_dropout")
def native_dropout(call: Call, x: Array, probability: float, is_training: bool | None) -> tuple[Array, Array]:
    return dropout(call, x, probability, is_training is not False), call.builder.full(x.shape, True)
