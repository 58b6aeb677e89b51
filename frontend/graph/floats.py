"""Sizes that come from float arithmetic, such as `floor(0.7 * n)`. The host computes them as Python would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import Unsupported

# By the name of SymPy's or PyTorch's class.
ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt")
_ARITHMETIC = {"Add": "addf", "Mul": "mulf", "FloatTrueDiv": "divf", "IntTrueDiv": "divf"}

# Beside this number a float has no room for a fraction, so adding it rounds to the nearest even integer.
_NO_FRACTION = 1.5 * 2**52
# From any size, this many of Heron's steps reach its square root.
_HERON_STEPS = 40


def is_whole(expr: Any) -> bool:
    return bool(expr.is_integer) or type(expr).__name__ == "ToFloat" or (expr.is_Number and expr % 1 == 0)


class Floats:
    """`size` gives the size for an expression that is an integer."""

    def __init__(self, builder: OpBuilder, size: Callable[[Any], Size]) -> None:
        self._builder, self._size = builder, size

    def rounded(self, expr: Any) -> Size:
        """The integer that one of `ROUNDINGS` gives."""
        kind, value = type(expr).__name__, self._real(expr.args[0])
        if kind == "RoundToInt":
            value = self._apply("subf", self._apply("addf", value, _NO_FRACTION), _NO_FRACTION)
        whole = self._truncated(value)
        if kind in ("FloorToInt", "CeilToInt"):
            rest = self._sign(self._apply("subf", value, self._of_size(whole)))
            whole += sizes.minimum(rest, 0) if kind == "FloorToInt" else sizes.maximum(rest, 0)
        return sizes.maximum(whole, 0) if _is_nonnegative(expr.args[0]) else whole

    def compare(self, left: Any, right: Any) -> Size:
        """-1, 0 or 1, as `left` is less than, equal to or greater than `right`."""
        return self._sign(self._apply("subf", self._real(left), self._real(right)))

    def _real(self, expr: Any) -> ir.Value:
        kind = type(expr).__name__
        if expr.is_Number:
            return self._builder.scalar(float(expr)).value
        if is_whole(expr):
            return self._of_size(self._size(expr))
        if kind in _ARITHMETIC:
            return functools.reduce(
                functools.partial(self._apply, _ARITHMETIC[kind]), map(self._real, expr.args)
            )
        if kind == "OpaqueUnaryFn_sqrt" or (
            kind == "FloatPow" and expr.args[1].is_Number and float(expr.args[1]) == 0.5
        ):
            return self._root(self._real(expr.args[0]))
        raise Unsupported(f"needs a size that is computed with {kind}, which devir cannot do")

    def _root(self, value: ir.Value) -> ir.Value:
        """It is exact for a square, and otherwise within a last place, which a size cannot show."""
        root = self._apply("addf", value, 1.0)
        for _ in range(_HERON_STEPS):
            root = self._apply("mulf", self._apply("addf", root, self._apply("divf", value, root)), 0.5)
        return root

    def _sign(self, value: ir.Value) -> Size:
        # x / (x * x + 1) lies within a half of 0, so scaling it up cannot overflow.
        small = self._apply("divf", value, self._apply("addf", self._apply("mulf", value, value), 1.0))
        return sizes.maximum(sizes.minimum(self._truncated(self._apply("mulf", small, 2.0**63)), 1), -1)

    def _apply(self, name: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
        right = self._builder.scalar(right).value if isinstance(right, float) else right
        return self._builder.create(f"arith.{name}", [left.type], [left, right]).result

    def _of_size(self, size: Size) -> ir.Value:
        create = self._builder.create
        integer = create("arith.index_cast", [ir.IntegerType.get_signless(64)], [self._builder.index(size)])
        return create("arith.sitofp", [ir.F64Type.get()], [integer.result]).result

    def _truncated(self, value: ir.Value) -> Size:
        create = self._builder.create
        integer = create("arith.fptosi", [ir.IntegerType.get_signless(64)], [value])
        return self._builder.graph.size_of(
            create("arith.index_cast", [ir.IndexType.get()], [integer.result]).result
        )


def _is_nonnegative(expr: Any) -> bool:
    """Whether it is made of sizes and positive numbers alone, without a difference."""
    return bool(expr.is_nonnegative) if expr.is_Atom else all(map(_is_nonnegative, expr.args))
