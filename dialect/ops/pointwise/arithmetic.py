"""Arithmetic, bitwise operations and rounding."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Constraints, Element
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.pointwise.base import Binary, Pointwise
from devir.dialect.types import ScalarType, TensorType
from devir.runtime.dtypes import DType
from devir.runtime.errors import ExecutionError

DIVISION_BY_ZERO = "integer division by zero"


class Add(Binary, name="add"):
    """`a + b`. On bools, their or."""

    formula, element = np.add, staticmethod(operator.add)


class Sub(Binary, name="sub"):
    """`a - b`."""

    kinds = "if"
    formula, element = np.subtract, staticmethod(operator.sub)


class Mul(Binary, name="mul"):
    """`a * b`. On bools, their and."""

    formula, element = np.multiply, staticmethod(operator.mul)


class MulTensor(Mul, name="mul_tensor"):
    """ATen's `mul.Tensor`: `a * b`, where either may be a builtin scalar, constant or not."""

    takes_scalars = True

    def infer(self, need: Constraints, *inputs: TensorType) -> TensorType:
        if all(isinstance(tensor, ScalarType) for tensor in inputs):
            raise Invalid("needs at least one tensor input; multiply scalars with the arith dialect")
        return super().infer(need, *inputs)

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        return False


class Div(Binary, name="div"):
    """`a / b`, in floating point."""

    floating, cost = True, 4
    formula, element = np.true_divide, staticmethod(operator.truediv)


class Division(Binary):
    kinds, cost = "if", 30

    def can_fail(self, result: TensorType) -> bool:
        return result.dtype.is_integer

    def reference(self, result: TensorType, *inputs: Data) -> Data:
        if result.dtype.is_integer and result.numel and (convert(inputs[1], result.dtype) == 0).any():
            raise ExecutionError(DIVISION_BY_ZERO)
        return super().reference(result, *inputs)


def _signs_differ(rest: Element, b: Element) -> Element:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


class Fmod(Division, name="fmod"):
    """The remainder with the sign of `a`. An integer division by zero is an error."""

    formula = np.fmod

    def element(self, a: Element, b: Element) -> Element:
        return a.fmod(b)


class Remainder(Division, name="remainder"):
    """The remainder with the sign of `b`. An integer division by zero is an error."""

    def formula(self, a: Data, b: Data) -> Data:
        rest = np.fmod(a, b)
        return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)

    def element(self, a: Element, b: Element) -> Element:
        rest = a.fmod(b)
        return _signs_differ(rest, b).where(rest + b, rest)


class TruncDivide(Division, name="trunc_divide"):
    """`a / b` rounded towards zero. An integer division by zero is an error."""

    def formula(self, a: Data, b: Data) -> Data:
        return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def element(self, a: Element, b: Element) -> Element:
        return (a / b).call("trunc") if a.dtype.is_float else a / b


class FloorDivide(Division, name="floor_divide"):
    """`a // b` as in Python. An integer division by zero is an error."""

    formula = np.floor_divide

    def element(self, a: Element, b: Element) -> Element:
        rest = a.fmod(b)
        if not a.dtype.is_float:
            return a / b - _signs_differ(rest, b).cast(a.dtype)
        exact = (a - rest) / b - _signs_differ(rest, b).cast(a.dtype)
        whole = exact.call("floor")
        whole = (exact - whole > 0.5).where(whole + 1, whole)
        return b.eq(0).where(a / b, exact.eq(0).where(a.like(0).call("copysign", a / b), whole))


class Pow(Binary, name="pow"):
    """`a ** b`. An integer to a negative power is 0, unless it is 1 or -1."""

    kinds, cost = "if", 100

    def formula(self, a: Data, b: Data) -> Data:
        if a.dtype.kind == "f":
            return np.power(a, b)
        return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))

    def element(self, a: Element, b: Element) -> Element:
        if a.dtype.is_float:
            return a.call("powf", b)
        power, square = a.like(1), a
        for bit in range(a.dtype.itemsize * 8):
            power, square = ((b >> bit) & 1).ne(0).where(power * square, power), square * square
        return ((b < 0) & a.ne(1) & a.ne(-1)).where(a.like(0), power)


class Maximum(Binary, name="maximum"):
    """The greater input, or NaN if either is."""

    def formula(self, a: Data, b: Data) -> Data:
        return np.where((a < b) | (b != b), b, a)

    def element(self, a: Element, b: Element) -> Element:
        return b.ne(b).where(b, (a < b).where(b, a))


class Minimum(Binary, name="minimum"):
    """The lesser input, or NaN if either is."""

    def formula(self, a: Data, b: Data) -> Data:
        return np.where((b < a) | (b != b), b, a)

    def element(self, a: Element, b: Element) -> Element:
        return b.ne(b).where(b, (b < a).where(b, a))


class Logaddexp(Binary, name="logaddexp"):
    """`log(exp(a) + exp(b))`, without overflow."""

    floating, cost = True, 40
    formula = np.logaddexp

    def element(self, a: Element, b: Element) -> Element:
        gap = a.eq(b).where(a.like(0), (a - b).call("absf"))  # Equal infinities have no difference.
        return (a < b).where(b, a) + (-gap).call("exp").call("log1p")


def combiner(name: str) -> Binary:
    """The op that a scan or scatter folds with."""
    known = {op.name: op for op in (Add(), Mul(), Maximum(), Minimum(), Logaddexp())}
    if name not in known:
        raise Invalid(f"cannot combine with '{name}'; use one of {', '.join(known)}")
    return known[name]


class Bitwise(Binary):
    kinds = "bi"


class BitwiseAnd(Bitwise, name="bitwise_and"):
    """`a & b`."""

    formula, element = np.bitwise_and, staticmethod(operator.and_)


class BitwiseOr(Bitwise, name="bitwise_or"):
    """`a | b`."""

    formula, element = np.bitwise_or, staticmethod(operator.or_)


class BitwiseXor(Bitwise, name="bitwise_xor"):
    """`a ^ b`."""

    formula, element = np.bitwise_xor, staticmethod(operator.xor)


class BitwiseNot(Pointwise, name="bitwise_not"):
    """`~x`."""

    kinds = "bi"
    formula, element = np.invert, staticmethod(operator.invert)


class Shift(Binary):
    kinds, cost = "i", 3

    def fits(self, count: Any) -> Any:
        return (count >= 0) & (count < count.dtype.itemsize * 8)


class ShiftLeft(Shift, name="shift_left"):
    """`a << b`, or 0 if `b` is negative or at least the number of bits."""

    def formula(self, a: Data, b: Data) -> Data:
        return np.where(self.fits(b), a << np.where(self.fits(b), b, 0), 0)

    def element(self, a: Element, b: Element) -> Element:
        return self.fits(b).where(a << b, 0)


class ShiftRight(Shift, name="shift_right"):
    """`a >> b`, keeping the sign. A negative `b`, or one of at least the number of bits, shifts all out."""

    def formula(self, a: Data, b: Data) -> Data:
        return np.where(self.fits(b), a >> np.where(self.fits(b), b, 0), -(a < 0).astype(a.dtype))

    def element(self, a: Element, b: Element) -> Element:
        return self.fits(b).where(a >> b, -(a < 0).cast(a.dtype))


class Neg(Pointwise, name="neg"):
    """`-x`."""

    kinds = "if"
    formula, element = np.negative, staticmethod(operator.neg)


class Abs(Pointwise, name="abs"):
    """The absolute value."""

    kinds = "if"
    formula = np.absolute

    def element(self, x: Element) -> Element:
        return x.call("absf") if x.dtype.is_float else (x < 0).where(-x, x)


class Relu(Pointwise, name="relu"):
    """0 where `x` is negative, else `x`."""

    kinds = "if"

    def formula(self, x: Data) -> Data:
        return np.where(x < 0, 0, x)

    def element(self, x: Element) -> Element:
        return (x < 0).where(x.like(0), x)


class Rounding(Pointwise):
    kinds = "if"

    def element(self, x: Element) -> Element:
        return x.call("roundeven" if self.name == "round" else self.name) if x.dtype.is_float else x


class Floor(Rounding, name="floor"):
    """Rounds down."""

    formula = np.floor


class Ceil(Rounding, name="ceil"):
    """Rounds up."""

    formula = np.ceil


class Trunc(Rounding, name="trunc"):
    """Rounds towards zero."""

    formula = np.trunc


class Round(Rounding, name="round"):
    """Rounds to the nearest integer, and halves to the even one."""

    formula = staticmethod(np.round)
