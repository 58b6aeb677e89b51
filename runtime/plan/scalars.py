"""The host's scalar arithmetic, keyed by the name of the `arith` op, with the predicate for comparisons."""

import math
import operator
from collections.abc import Callable
from typing import Any

from devir.runtime.errors import ArgumentError


def floor_divide(a: int, b: int) -> int:
    # The size of an empty tensor's dimension can be a divisor; the quotient then sizes nothing.
    return a // b if b else 0


def _truncating_divide(a: int, b: int) -> int:
    if b == 0:
        raise ArgumentError(f"the program divides the scalar {a} by zero; pass a divisor that is not zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _float_divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _checked(operation: Callable[..., int]) -> Callable[..., int]:
    def apply(*operands: int) -> int:
        result = operation(*operands)
        if not -(2**63) <= result < 2**63:
            raise ArgumentError(
                f"a size or scalar is too large: {result} overflows 64 bits; pass smaller ones"
            )
        return result

    return apply


OPERATIONS: dict[str, Callable[..., Any]] = {
    "addi": _checked(operator.add),
    "subi": _checked(operator.sub),
    "muli": _checked(operator.mul),
    "floordivsi": _checked(floor_divide),
    "ceildivsi": _checked(lambda a, b: -floor_divide(-a, b)),
    "divsi": _checked(_truncating_divide),
    "remsi": lambda a, b: a - b * _truncating_divide(a, b),
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "index_cast": int,
    "index_castui": int,
    "extui": int,
    "sitofp": float,
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": _float_divide,
    "negf": operator.neg,
    "select": lambda condition, a, b: a if condition else b,
    "cmpi eq": operator.eq,
    "cmpi ne": operator.ne,
    "cmpi slt": operator.lt,
    "cmpi sle": operator.le,
    "cmpi sgt": operator.gt,
    "cmpi sge": operator.ge,
    "fptosi": _checked(lambda a: int(a) if math.isfinite(a) else a),
}
