"""float64 functions as vector arithmetic, and the float32 functions that are computed with them."""

from __future__ import annotations

import math
from collections.abc import Callable

from devir.lowering.backends.cpu.math.approximations import clamped, log1p, polynomial
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# Adding this rounds to an integer, which the low bits of the sum then hold.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**52, 0x4338000000000000
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# The first part has so few bits that its products with exponents are exact.
_LN2 = 6.93147180369123816490e-01, 1.90821492927058770002e-10
# Taylor's series: of expm1(x) / x within ln(2) / 2 of zero, and of (atanh(x) / x - 1) / x^2 within 0.172.
_EXP_SERIES = [1 / math.factorial(n) for n in range(1, 14)]
_ATANH_SERIES = [1 / n for n in range(3, 23, 2)]


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """`expm1` of the rest, and two powers of two, which between them reach the subnormals and infinity."""
    x = clamped(x, -746.0, 710.0)
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.fma(-_LN2[1], whole.fma(-_LN2[0], x))
    exponent = shifted.bitcast(DType.int64) - _ROUNDER_BITS
    half = exponent >> 1
    first, second = (((part + 1023) << 52).bitcast(DType.float64) for part in (half, exponent - half))
    return (rest * rest).fma(polynomial(rest, _EXP_SERIES[1:]), rest), first, second


def exp(x: Value) -> Value:
    vanishes = x < -746.0  # Subnormal arithmetic is slow, and masked scores all underflow.
    excess, first, second = _reduced(vanishes.where(0.0, x))
    return vanishes.where(0.0, (excess + 1) * first * second)


def expm1(x: Value) -> Value:
    excess, first, second = _reduced((x < -40.0).where(-40.0, x))
    scale = first * second
    result = (x > 40.0).where((excess + 1) * first * second, excess.fma(scale, scale - 1))
    return x.eq(0).where(x, result)


def log(x: Value) -> Value:
    tiny = x < 2.0**-1022
    bits = tiny.where(x * 2.0**54, x).bitcast(DType.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52  # so that the mantissa lies between sqrt(1/2) and sqrt(2)
    rest = (bits - (exponent << 52)).bitcast(DType.float64) - 1
    whole = (tiny.where(exponent - 54, exponent) + _ROUNDER_BITS).bitcast(DType.float64) - _ROUNDER
    # log(1 + rest) is 2 atanh(ratio), and 2 ratio is rest - ratio * rest.
    ratio = rest / (rest + 2)
    tail = ratio * (2 * ratio * ratio).fma(polynomial(ratio * ratio, _ATANH_SERIES), -rest)
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(whole.fma(_LN2[0], rest + whole.fma(_LN2[1], tail)), special)


def tanh(x: Value) -> Value:
    excess = expm1(x.call("absf") * -2)
    return (excess / (excess + 2)).call("copysign", x)


def _power(x: Value, y: Value) -> Value:
    size, half = x.call("absf"), y * 0.5
    result = (y.eq(0) | size.eq(1)).where(1.0, exp(y * log(size)))
    is_whole = y.call("floor").eq(y)
    signed = (is_whole & half.call("floor").ne(half)).where(result.call("copysign", x), result)
    return ((x < 0) & (x > -math.inf) & ~is_whole).where(math.nan, signed)


def _sinh(x: Value) -> Value:
    excess = expm1(x.call("absf"))
    return ((excess + 1 / (1 / excess + 1)) * 0.5).call("copysign", x)


def _cosh(x: Value) -> Value:
    power = exp(x.call("absf"))
    return (power + 1 / power) * 0.5


def _asinh(x: Value) -> Value:
    size = x.call("absf")
    return (size < 2.0**-13).where(x, log(size + (size * size + 1).call("sqrt")).call("copysign", x))


def _in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*(x.cast(DType.float64) for x in operands)).cast(DType.float32)


FLOAT64: dict[str, Callable[..., Value]] = {each.__name__: each for each in (exp, expm1, log, log1p, tanh)}
_FORMULAS: dict[str, Callable[..., Value]] = {
    "powf": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": lambda x: (x < 1).where(math.nan, log(x + (x * x - 1).call("sqrt"))),
    "atanh": lambda x: (x.call("absf") < 2.0**-13).where(x, log((1 + x) / (1 - x)) * 0.5),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
}
FLOAT32 = {name: _in_float64(formula) for name, formula in _FORMULAS.items()}
