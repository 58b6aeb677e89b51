"""Python numbers that are not sizes, as rank-0 tensors: floats made from sizes, and what `.item()` reads."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from devir.dialect.builders.array import Array, Operand
from devir.dialect.builders.op_builder import OpBuilder
from devir.frontend.graph.symbols import SYMBOLIC, Symbols, folding
from devir.frontend.rules.registry import Unsupported
from devir.runtime.device import CPU
from devir.runtime.dtypes import DType

_method = operator.methodcaller
# By the name of SymPy's or PyTorch's class.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": folding(operator.add),
    "Mul": folding(operator.mul),
    **dict.fromkeys(["Min", "And"], folding(lambda a, b: a.minimum(b))),
    **dict.fromkeys(["Max", "Or"], folding(lambda a, b: a.maximum(b))),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], lambda a, b: a.cast(DType.float64) / b),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["FloatPow", "Pow", "PowByNatural"], operator.pow),
    **{f"OpaqueUnaryFn_{name}": _method(name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{
        f"{name.capitalize()}ToInt": lambda a, name=name: getattr(a, name)().cast(DType.int64)
        for name in ("trunc", "floor", "ceil", "round")
    },
    "TruncToFloat": _method("trunc"),
    "ToFloat": _method("cast", DType.float64),
    "Abs": abs,
    "Not": operator.invert,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
}


class Numbers:
    def __init__(self, builder: OpBuilder, symbols: Symbols) -> None:
        self._builder, self._symbols = builder, symbols
        self._read: dict[Any, Array] = {}
        self._assertions: list[tuple[Array, str]] = []

    def read(self, number: Any, source: Array) -> None:
        """`number` is the one element of `source`. Like eager, this brings it to the host."""
        value = source.reshape(())
        value = value if value.device in (None, CPU) else value.to(CPU)
        with self._builder.on(value.device):
            wide = value.cast(DType.float64 if value.dtype.is_float else DType.int64)
        expr = number.node.expr
        if self._symbols.knows(expr) or self.is_read(number):
            # Export has taken an assertion at its word, and put the other side in place of the number.
            message = f"the model asserts that item() gives {self._symbols.shown(expr)}, which is false"
            self._assertions.append((wide.eq(self._computed(expr)), message))
        else:
            self._read |= dict.fromkeys(expr.free_symbols, wide)

    def is_read(self, number: Any) -> bool:
        """Whether it follows from what was read, with or without sizes."""
        symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else set()
        return bool(symbols & self._read.keys()) and all(
            map(self._symbols.knows, symbols - self._read.keys())
        )

    def operand(self, number: Any) -> Operand:
        """A size, a float or a rank-0 tensor."""
        if not isinstance(number, torch.SymFloat) and not self.is_read(number):
            return self._symbols.size(number)
        expr = number.node.expr
        return float(expr) if expr.is_number else self._computed(expr)

    def require(self, condition: Any) -> None:
        expr = condition.node.expr
        message = (
            f"the model asserts {self._symbols.shown(expr)} of what it reads with item(), which is false"
        )
        self._assertions.append((self._computed(expr), message))

    def checked(self, result: Array) -> Array:
        """`result`, which cannot be computed unless all that was required holds."""
        for holds, message in self._assertions:
            with self._builder.on(result.device):
                result = result.checked(holds, message=message)
        return result

    def _computed(self, expr: Any) -> Array:
        if expr in self._read:
            return self._read[expr]
        kind, is_whole = type(expr).__name__, expr.is_Boolean or expr.is_Relational or expr.is_integer
        if expr.is_Boolean and not expr.free_symbols:
            return self._builder.full((), bool(expr))
        if expr.is_number and not is_whole:
            return self._builder.full((), float(expr), DType.float64)
        if is_whole and self._symbols.knows(expr):
            whole = self._builder.full((), self._symbols.size(expr), DType.int64)
            return whole if expr.is_integer else whole.cast(DType.bool)
        if kind == "Piecewise" and len(expr.args) == 2:
            (chosen, condition), (other, _) = (map(self._computed, piece) for piece in expr.args)
            return self._builder.where(condition, chosen, other)
        if kind not in _FUNCTIONS:
            raise Unsupported(f"needs the number {self._symbols.shown(expr)}, which devir cannot compute")
        operands = list(map(self._computed, expr.args))
        if not is_whole:
            operands = [operand.cast(DType.float64) for operand in operands]
        return _FUNCTIONS[kind](*operands)
