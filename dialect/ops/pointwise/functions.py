"""Pointwise real functions. Bools and integers promote to float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Element
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType


class Function(Pointwise):
    """A real function. Unless it says otherwise, it is the op of that name in MLIR's math dialect."""

    floating, cost = True, 20

    def reference(self, result: TensorType, *inputs: Data) -> Data:
        return self.formula(*(convert(convert(data, result.dtype.compute), DType.float64) for data in inputs))

    def element(self, x: Element, *others: Element) -> Element:
        return x.call(self.name, *others)


class Sqrt(Function, name="sqrt"):
    """The square root."""

    formula = np.sqrt


class Rsqrt(Function, name="rsqrt"):
    """`1 / sqrt(x)`."""

    def formula(self, x: Data) -> Data:
        return 1 / np.sqrt(x)

    def element(self, x: Element, *others: Element) -> Element:
        return 1 / x.call("sqrt")


class Exp(Function, name="exp"):
    """`e ** x`."""

    formula = np.exp


class Expm1(Function, name="expm1"):
    """`exp(x) - 1`, accurate near 0."""

    formula = np.expm1


class Log(Function, name="log"):
    """The natural logarithm."""

    formula = np.log


class Log1p(Function, name="log1p"):
    """`log(1 + x)`, accurate near 0."""

    formula = np.log1p


class Sin(Function, name="sin"):
    """The sine."""

    formula = np.sin


class Cos(Function, name="cos"):
    """The cosine."""

    formula = np.cos


class Exp2(Function, name="exp2"):
    """`2 ** x`."""

    formula = np.exp2


class Log2(Function, name="log2"):
    """The logarithm to base 2."""

    formula = np.log2


class Log10(Function, name="log10"):
    """The logarithm to base 10."""

    formula = np.log10


class Tan(Function, name="tan"):
    """The tangent."""

    formula = np.tan


class Asin(Function, name="asin"):
    """The inverse sine."""

    formula = np.arcsin


class Acos(Function, name="acos"):
    """The inverse cosine."""

    formula = np.arccos


class Atan(Function, name="atan"):
    """The inverse tangent."""

    formula = np.arctan


class Sinh(Function, name="sinh"):
    """The hyperbolic sine."""

    formula = np.sinh


class Cosh(Function, name="cosh"):
    """The hyperbolic cosine."""

    formula = np.cosh


class Asinh(Function, name="asinh"):
    """The inverse hyperbolic sine."""

    formula = np.arcsinh


class Acosh(Function, name="acosh"):
    """The inverse hyperbolic cosine."""

    formula = np.arccosh


class Atanh(Function, name="atanh"):
    """The inverse hyperbolic tangent."""

    formula = np.arctanh


class Atan2(Function, name="atan2"):
    """The angle of the point `(b, a)`."""

    arity = 2
    formula = np.arctan2


class Hypot(Function, name="hypot"):
    """`sqrt(a*a + b*b)`, without overflow on the way."""

    arity = 2
    formula = np.hypot

    def element(self, x: Element, *others: Element) -> Element:
        a, b = x.call("absf"), others[0].call("absf")
        large, small = (a < b).where(b, a), (a < b).where(a, b)
        ratio = large.eq(0).where(small, small / large)
        return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, large * (1 + ratio * ratio).call("sqrt"))


class Copysign(Function, name="copysign"):
    """The magnitude of `a` with the sign of `b`."""

    arity, cost = 2, 1
    formula = np.copysign


class Erfc(Function, name="erfc"):
    """`1 - erf(x)`, accurate for large `x`."""

    formula = staticmethod(np.vectorize(math.erfc, otypes=[np.float64]))


class Lgamma(Function, name="lgamma"):
    """The logarithm of the gamma function's absolute value."""

    cost = 100

    def formula(self, x: Data) -> Data:
        from scipy.special import gammaln  # It takes a while to import.

        # SciPy gives infinity for a subnormal, where the function is -log|x| to the last bit.
        return np.where(np.isinf(x), np.inf, np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), gammaln(x)))


class Tanh(Function, name="tanh"):
    """The hyperbolic tangent."""

    formula = np.tanh


_erf = np.vectorize(math.erf, otypes=[np.float64])


class Erf(Function, name="erf"):
    """The error function."""

    formula = staticmethod(_erf)


class Sigmoid(Function, name="sigmoid"):
    """`1 / (1 + exp(-x))`."""

    def formula(self, x: Data) -> Data:
        return 1 / (1 + np.exp(-x))

    def element(self, x: Element, *others: Element) -> Element:
        return 1 / (1 + (-x).call("exp"))


class Gelu(Function, name="gelu"):
    """`x` times the normal distribution function at `x`, or with `approximate` the tanh form of that."""

    approximate: bool = False

    def _tanh_argument(self, x: Any) -> Any:
        return x * (math.sqrt(2 / math.pi) + math.sqrt(2 / math.pi) * 0.044715 * (x * x))

    def formula(self, x: Data) -> Data:
        return (
            0.5
            * x
            * (1 + (np.tanh(self._tanh_argument(x)) if self.approximate else _erf(x * math.sqrt(0.5))))
        )

    def element(self, x: Element, *others: Element) -> Element:
        odd = self._tanh_argument(x).call("tanh") if self.approximate else (x * math.sqrt(0.5)).call("erf")
        return 0.5 * x * (1 + odd)
