"""float32 functions as vector arithmetic. Listed coefficients are minimax fits of the relative error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# Adding this rounds to an integer, which the low bits of the sum then hold.
_ROUNDER = 1.5 * 2**23
# The first part has so few bits that its products with exponents are exact.
_LN2 = 0.693359375, math.log(2) - 0.693359375
# Within ln(2) / 2 of zero.
_EXP_SERIES = 1.0, 1.0, 0.5, 0.16666578, 0.041666854, 0.008363145, 0.0013901287
# Multiplies by a power of two, with the right results at both ends of the range.
_SCALE = "llvm.x86.avx512.mask.scalef.ps.512"


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def clamped(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def exp(x: Value) -> Value:
    vanishes = x < -104.0
    x = (x > 89.0).where(89.0, x)
    can_scale = x.width == 16 and "avx512f" in x.code.features
    if not can_scale:
        # Masked scores all underflow, and subnormal arithmetic is slow.
        x = vanishes.where(0.0, x)
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.fma(-_LN2[1], whole.fma(-_LN2[0], x))
    power = polynomial(rest, _EXP_SERIES)
    if can_scale:
        every_lane, current_rounding = x.code.constant(-1, DType.int16), x.code.constant(4, DType.int32)
        operands = power, whole, power, every_lane, current_rounding
        return vanishes.where(0.0, x.code.call(_SCALE, *operands, result=DType.float32, width=16))
    # Scaling in two halves reaches both the subnormals and infinity.
    exponent = shifted.bitcast(DType.int32) - 0x4B400000
    half = exponent >> 1
    first, second = (((part + 127) << 23).bitcast(DType.float32) for part in (half, exponent - half))
    return vanishes.where(0.0, power * first * second)


def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = tiny.where(x * 2.0**23, x).bitcast(DType.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # so that the mantissa lies between sqrt(1/2) and sqrt(2)
    rest = (bits - (exponent << 23)).bitcast(DType.float32) - 1
    whole = tiny.where(exponent - 23, exponent).cast(DType.float32)
    series = (-0.5, 0.3333333, -0.24999994, 0.20000716, -0.16668054, 0.142493, -0.124202296, 0.11677367)
    tail = polynomial(rest, (*series, -0.115140654, 0.07035832)).fma(rest * rest, whole * _LN2[1])
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(whole.fma(_LN2[0], rest + tail), special)


def expm1(x: Value) -> Value:
    return (x.call("absf") < math.log(2) / 2).where(x * polynomial(x, _EXP_SERIES[1:]), exp(x) - 1)


def log1p(x: Value) -> Value:
    rounded = x + 1
    # The second term makes up for the rounding of the sum.
    corrected = rounded.call("log") + (x - (rounded - 1)) / rounded
    return (rounded.eq(1) | x.eq(math.inf)).where(x, rounded.eq(0).where(-math.inf, corrected))


def _odd_rational(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """For a function that is -1 or 1 beyond `limit`."""
    square = x * x
    ratio = x * polynomial(square, numerator) / polynomial(square, denominator)
    return clamped((square >= limit**2).where(x, ratio), -1.0, 1.0)


def tanh(x: Value) -> Value:
    numerator = 1.0, 0.1337972, 0.0034940362, 2.0583508e-05, 1.3319104e-08
    return _odd_rational(x, 9.02, numerator, (1.0, 0.46713033, 0.02587108, 0.00032830954, 7.7620336e-07))


def erf(x: Value) -> Value:
    numerator = 1.1283791, 0.19078358, 0.05279025, 0.0037795983, 0.00028480834, 2.0419725e-06
    return _odd_rational(
        x, 3.93, numerator, (1.0, 0.50241023, 0.11425742, 0.014997415, 0.00116521, 3.800408e-05)
    )


# Beyond this the reduction of an angle loses accuracy, and the C library takes over.
ANGLE_LIMIT = 2.0**20


def _sine(x: Value, quarter_turns: int) -> Value:
    wide = x.cast(DType.float64)
    shifted = wide.fma(2 / math.pi, 1.5 * 2**52)
    turns = shifted - 1.5 * 2**52
    # pi/2 in two parts, the first with 33 bits.
    rest = turns.fma(-6.077100506506192e-11, turns.fma(-1.5707963267341256, wide)).cast(DType.float32)
    quadrant, square = shifted.bitcast(DType.int64).cast(DType.int32) + quarter_turns, rest * rest
    sine = rest * polynomial(square, (1.0, -0.16666664, 0.008332744, -0.00019587322))
    cosine = polynomial(square, (1.0, -0.5, 0.041666664, -0.0013888318, 2.4549741e-05))
    result = (quadrant & 1).eq(0).where(sine, cosine)
    return (quadrant & 2).eq(0).where(result, -result)


def sin(x: Value) -> Value:
    return x.eq(0).where(x, _sine(x, 0))


def cos(x: Value) -> Value:
    return _sine(x, 1)


def atan2(y: Value, x: Value) -> Value:
    a, b = y.call("absf"), x.call("absf")
    is_steep = a > b
    # Zero by zero and infinity by infinity have angles too.
    ratio = a.eq(b).where(a.ne(0).cast(a.dtype), is_steep.where(b, a) / is_steep.where(a, b))
    is_far = ratio > math.sqrt(2) - 1
    rest = is_far.where((ratio - 1) / (ratio + 1), ratio)
    series = [(-1) ** n / (2 * n + 1) for n in range(1, 9)]
    angle = (rest * rest * rest).fma(polynomial(rest * rest, series), rest)
    angle = is_far.where(angle + math.pi / 4, angle)
    angle = is_steep.where(math.pi / 2 - angle, angle)
    return (x.bitcast(DType.int32) < 0).where(math.pi - angle, angle).call("copysign", y)


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).call("sqrt")


def fmod(a: Value, b: Value) -> Value:
    """Exact, since the product has at most 48 bits."""
    wide, divisor = a.cast(DType.float64), b.cast(DType.float64)
    return (wide - (wide / divisor).call("trunc") * divisor).cast(DType.float32).call("copysign", a)


def _is_large_angle(x: Value) -> Value:
    return x.call("absf") > ANGLE_LIMIT


def _has_long_quotient(a: Value, b: Value) -> Value:
    return ~(a.call("absf") < b.call("absf") * 2.0**23) | b.call("absf").eq(math.inf)


FLOAT32: dict[str, Callable[..., Value]] = {
    **{each.__name__: each for each in (atan2, cos, erf, exp, expm1, fmod, log, log1p, sin, tanh)},
    "tan": lambda x: sin(x) / cos(x),
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, _other_leg(x)),
    "acos": lambda x: atan2(_other_leg(x), x),
}
# The arguments for which a function is left to the C library.
OUT_OF_REACH: dict[str, Callable[..., Value]] = {
    "sin": _is_large_angle,
    "cos": _is_large_angle,
    "tan": _is_large_angle,
    "fmod": _has_long_quotient,
}
