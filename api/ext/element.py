"""The values that a plugin's element code computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from devir.dialect.diagnostics import Invalid
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# Those of MLIR's math dialect that every back end has, with their number of operands.
FUNCTIONS = dict.fromkeys(
    [
        "absf",
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "ceil",
        "cos",
        "cosh",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "log",
        "log10",
        "log1p",
        "log2",
        "roundeven",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
        "trunc",
    ],
    1,
) | dict.fromkeys(("atan2", "copysign", "powf"), 2)


def _binary(apply: Callable[[Value, Value], Value], reflected: bool = False) -> Any:
    def method(self: Element, other: Element | float) -> Element:
        a, b = self.value, self._matching(other)
        return Element(apply(b, a) if reflected else apply(a, b))

    return method


def _divide(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        raise Invalid(f"divides elements of {a.dtype}; set floating = True, or cast them")
    return a / b


class Element:
    """A kernel's `Value`, narrowed to what is promised. It refuses what would quietly differ from NumPy."""

    def __init__(self, value: Value) -> None:
        self.value, self.dtype = value, value.dtype

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __truediv__, __rtruediv__ = _binary(_divide), _binary(_divide, True)
    __and__, __or__, __xor__ = _binary(operator.and_), _binary(operator.or_), _binary(operator.xor)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _binary(Value.eq), _binary(Value.ne)

    def __neg__(self) -> Element:
        return Element(-self.value)

    def __invert__(self) -> Element:
        return Element(~self.value)

    def __bool__(self) -> bool:
        raise Invalid("branches on an element, which is not known until the program runs; use `where`")

    def where(self, a: Element | float, b: Element | float) -> Element:
        model = a if isinstance(a, Element) else b
        if self.dtype is not DType.bool or not isinstance(model, Element):
            raise Invalid("needs `condition.where(a, b)` with a bool condition, and an element as a or b")
        return Element(self.value.where(model._matching(a), model._matching(b)))

    def call(self, function: str, *others: Element | float) -> Element:
        if FUNCTIONS.get(function) != 1 + len(others):
            raise Invalid(
                f"calls '{function}' with {1 + len(others)} operands; use one of {', '.join(FUNCTIONS)}"
            )
        if not self.dtype.is_float:
            raise Invalid(f"calls '{function}' on {self.dtype}; set floating = True, or cast it")
        return Element(self.value.call(function, *map(self._matching, others)))

    def cast(self, dtype: Any) -> Element:
        """A 16-bit float is rounded and then held as a float32, like all that a kernel computes with."""
        dtype = DType.of(dtype)
        return Element(self.value.cast(dtype).cast(dtype.compute))

    def _matching(self, other: Element | float) -> Value:
        if isinstance(other, Element) and other.dtype is self.dtype:
            return other.value
        if isinstance(other, Element) or not (self.dtype.is_float or isinstance(other, int)):
            shown = other.dtype if isinstance(other, Element) else other
            raise Invalid(f"mixes {self.dtype} with {shown}; set floating = True, or cast one of them")
        return self.value.like(other)
