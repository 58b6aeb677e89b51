"""Rules for special functions. They are series in float64, which is slow but leaves no error in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.frontend.rules.registry import Call, rule
from devir.runtime.dtypes import DType

# B(2), B(4), and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# The asymptotic series are used this far from the argument.
_SHIFT = 10


def _in_float64(*names: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(function: Callable[..., Array]) -> Callable[..., Array]:
        @rule(*names)
        def apply(call: Call, *operands: Operand) -> Array:
            return function(*(call.converted(x).cast(DType.float64) for x in operands)).cast(call.dtype)

        return function

    return register


def _polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, each: x * total + each, reversed(coefficients))  # type: ignore


def _steps(x: Array, count: int) -> Array:
    """Counts along a new first dimension, over which a series in `x` is summed."""
    return x.builder.iota([count, *[1] * x.rank], 0, DType.float64)


@_in_float64("digamma", "special_digamma", "special_psi")
def digamma(x: Array) -> Array:
    where = x.builder.where
    near = where(x < 0, 1 - x, x)
    far = near + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = far.log() - 0.5 / far - series - (1 / (near + _steps(x, _SHIFT))).sum(0)
    fraction = x - x.trunc()
    reflected = where(fraction.eq(0), math.nan, value - math.pi / (math.pi * fraction).tan())
    return where(x.eq(0), -1 / x, where(x < 0, reflected, value))


def _positive_zeta(s: Any, q: Array) -> Array:
    """Hurwitz's zeta function for s > 1 and q > 0, by Euler and Maclaurin's formula."""
    far = q + _SHIFT
    tail, term = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + term * (number / math.factorial(2 * k))
        term = term * ((s + 2 * k - 1) * (s + 2 * k)) / (far * far)
    total = ((q + _steps(q, _SHIFT)) ** -s).sum(0) + tail * far**-s
    return q.builder.where(q.eq(math.inf), 0.0, total)


@rule("polygamma", "special_polygamma")
def polygamma(call: Call, order: int, given: Array) -> Array:
    x, where = call.converted(given).cast(DType.float64), call.builder.where
    if order == 0:
        return digamma(x).cast(call.dtype)
    # Left of zero, the sum over all whole steps from x is a polynomial in the cotangent.
    terms = [0.0, 1.0]
    for _ in range(order):
        slopes = [power * term for power, term in enumerate(terms)][1:]
        terms = [a + b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    cotangent = 1 / (math.pi * (x - x.round())).tan()
    both_ways = _polynomial(cotangent, terms) * math.pi ** (order + 1)
    one_way = _positive_zeta(order + 1.0, where(x < 0, 1 - x, x)) * float(math.factorial(order))
    sign = 1 if order % 2 else -1
    value = where(x < 0, sign * both_ways - one_way, sign * one_way)
    return where((x <= 0) & x.eq(x.floor()), sign * math.inf, value).cast(call.dtype)


def _inverse_erfc(tail: Array, centre: Array) -> Array:
    """The y >= 0 with erfc(y) = `tail` and erf(y) = `centre`; the smaller of the two has the digits."""
    where = tail.builder.where
    # Winitzki's estimate is within 0.4%, and each of Halley's steps cubes the error.
    logarithm = where(centre < 0.5, (-centre * centre).log1p(), (tail * (2 - tail)).log())
    middle, ratio = 2 / (math.pi * 0.147) + logarithm / 2, -logarithm / 0.147
    y = (ratio / ((middle * middle + ratio).sqrt() + middle)).sqrt()
    for _ in range(4):
        step = (
            where(centre < 0.5, y.erf() - centre, tail - y.erfc()) * (y * y).exp() * (math.sqrt(math.pi) / 2)
        )
        y = y - step / (1 + y * step)
    return where(tail.eq(0), math.inf, y)


@_in_float64("erfinv", "special_erfinv")
def erfinv(x: Array) -> Array:
    return _inverse_erfc(1 - abs(x), abs(x)).copysign(x)


@_in_float64("special_ndtri")
def ndtri(p: Array) -> Array:
    return (_inverse_erfc(2 * p.minimum(1 - p), abs(2 * p - 1)) * math.sqrt(2)).copysign(p - 0.5)


@_in_float64("special_erfcx")
def erfcx(x: Array) -> Array:
    terms = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k for k in range(8)]
    asymptotic = _polynomial(1 / (x * x), terms) / (x * math.sqrt(math.pi))
    return x.builder.where(x > 25, asymptotic, (x * x).exp() * x.erfc())


def _scaled_bessel(order: int, x: Array) -> Array:
    """`exp(-|x|) I(x)`, by the power series near zero and by Hankel's expansion beyond."""
    size, k = abs(x), _steps(x, 48)
    ratios = (size * size / 4) / ((k + 1) * (k + 1 + order))
    near = (1 + ratios.scan(0, "mul").sum(0)) * (size / 2 if order else 1) * (-size).exp()
    terms = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * j + 8) for j in range(n)) for n in range(16)]
    far = _polynomial(1 / size, terms) / (2 * math.pi * size).sqrt()
    value = x.builder.where(size < 25, near, far)
    return value.copysign(x) if order else value


def _bessel(order: int, x: Array) -> Array:
    return _scaled_bessel(order, x) * abs(x).exp()


for _order in (0, 1):
    _in_float64(f"special_i{_order}e")(functools.partial(_scaled_bessel, _order))
    _in_float64(f"i{_order}", f"special_i{_order}", f"special_modified_bessel_i{_order}")(
        functools.partial(_bessel, _order)
    )
