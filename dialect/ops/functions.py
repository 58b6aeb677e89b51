"""Pointwise real functions. Bools and integers promote to float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from devir.dialect.ops.pointwise import Element, Pointwise
from devir.dialect.types import TensorType
from devir.dialect.values import Data, convert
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
