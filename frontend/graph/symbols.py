"""Export's symbolic numbers, which are SymPy expressions, as the dialect's sizes and checks."""

from __future__ import annotations

import functools
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.function.signature import make_symbol
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import Shape
from devir.frontend.graph import floats
from devir.frontend.rules.registry import Unsupported
from devir.frontend.torch_internals import SymExprPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def settled(value: Any) -> Any:
    """An int in place of a symbol whose size tracing has since fixed; anything else itself."""
    return int(value) if isinstance(value, torch.SymInt) and value.node.expr.is_number else value


def hint_of(number: Any) -> Any:
    """Its value for the example inputs."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def at_most(a: Size, b: Size) -> Size:
    """1 if a <= b, else 0. Conditions are sizes too, and so fold away where they are certain."""
    # PyTorch compares sizes with the ends of int64, where the difference would overflow.
    a, b = (min(max(side, -(2**62)), 2**62) if isinstance(side, int) else side for side in (a, b))
    return sizes.minimum(sizes.maximum(b - a + 1, 0), 1)


def equal(a: Size, b: Size) -> Size:
    return sizes.minimum(at_most(a, b), at_most(b, a))


def folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(combine, operands)


# By the name of SymPy's or PyTorch's class.
_INTEGER_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": folding(operator.add),
    "Mul": folding(operator.mul),
    **dict.fromkeys(["Min", "And"], folding(sizes.minimum)),
    **dict.fromkeys(["Max", "Or"], folding(sizes.maximum)),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], sizes.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["ToFloat", "Identity"], lambda a: a),
    "CeilDiv": sizes.ceildiv,
    "Abs": lambda a: sizes.maximum(a, -a),
    "Equality": equal,
    "Unequality": lambda a, b: 1 - equal(a, b),
    "LessThan": at_most,
    "GreaterThan": lambda a, b: at_most(b, a),
    "StrictLessThan": lambda a, b: at_most(a + 1, b),
    "StrictGreaterThan": lambda a, b: at_most(b + 1, a),
    "Not": lambda a: 1 - a,
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "FloorToInt": sizes.floordiv,
    "CeilToInt": sizes.ceildiv,
    "TruncToInt": lambda a, b: sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b,
}


class Symbols:
    """`ranges` are the exported program's, and `shape_env` is that of its example values."""

    def __init__(self, builder: OpBuilder, ranges: Mapping[Any, Any], shape_env: Any) -> None:
        self._builder, self._ranges, self._shape_env = builder, ranges, shape_env
        self._sizes: dict[Any, Size] = {}
        self._names: dict[Any, str] = {}
        self._taken: set[str] = set()
        self._derived: list[tuple[Size, str]] = []
        self._checked: set[Size] = set()

    def declare(self, shapes: Mapping[str, Any]) -> dict[str, Shape]:
        """The shapes of the arguments, whose dimensions give the symbols their values."""
        dims = {
            (name, dim): size.node
            for name, shape in shapes.items()
            for dim, size in enumerate(shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        }
        own: dict[tuple[str, int], Size] = {}
        # A derived dimension comes last, since it needs a symbol of its own only if its root is nowhere.
        for (name, dim), node in sorted(dims.items(), key=lambda item: not item[1].expr.is_Symbol):
            unknown = node.expr.free_symbols - self._sizes.keys()
            if unknown:
                own[name, dim] = self._symbol(node, f"{name}_{dim}")
                self._solve(node.expr, unknown, own[name, dim])
        return {
            name: tuple(
                own[name, dim] if (name, dim) in own else self.size(size) for dim, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }

    def _symbol(self, node: Any, fallback: str) -> Size:
        given = self._given_name(node.expr)
        name = re.sub(r"\W+", "_", given or fallback).strip("_")
        while name in self._taken or keyword.iskeyword(name) or not name.isidentifier():
            name = f"_{name}"
        self._taken.add(name)
        low, high = self._range(node.expr)
        # Export takes each size to be at least 2, yet lets its programs be called with 0 and 1.
        return make_symbol(name, 0 if low == 2 and not given else low or 0, high, node.hint).expr

    def _given_name(self, expr: Any) -> str | None:
        for source in self._shape_env.var_to_sources.get(expr, ()):
            if name := self._shape_env.source_name_to_debug_name.get(source.name):
                return name
        return None

    def _range(self, expr: Any) -> list[int | None]:
        bounds = self._ranges.get(expr) or self._shape_env.bound_sympy(expr)
        return [int(end) if isinstance(end, sympy.Integer) else None for end in (bounds.lower, bounds.upper)]

    def _solve(self, expr: Any, unknown: set[Any], value: Size) -> None:
        root, *others = unknown
        offset, term = expr.as_coeff_Add()
        factor, rest = term.as_coeff_Mul()
        if others or rest != root:
            raise Unsupported(f"has the size {expr}, which is not a multiple of one Dim plus a constant")
        self._sizes[root] = sizes.floordiv(value - int(offset), int(factor))
        self._names[root] = str(self._sizes[root])
        wanted = f"{factor}*n" + (f" + {offset}" if offset else "")
        self._derived.append((equal(self.size(expr), value), f"size {value} must be {wanted} for a whole n"))

    def check_arguments(self) -> None:
        """Once the function has its arguments, check the derived sizes that have a symbol of their own."""
        for holds, message in self._derived:
            self.require(holds, message)

    def bind(self, number: torch.SymInt, name: str, value: Size) -> None:
        """Give the symbol of an integer argument its value."""
        expr = number.node.expr
        if expr.is_Symbol and expr not in self._sizes:
            self._sizes[expr], self._names[expr] = value, name
        low, high = self._range(expr)
        self.require(equal(self.size(expr), value), f"argument '{name}' must equal {self.shown(expr)}")
        if low is not None:
            self.require(at_most(0 if low == 2 else low, value), f"argument '{name}' must be at least {low}")
        if high is not None:
            self.require(at_most(value, high), f"argument '{name}' must be at most {high}")

    def free(self) -> set[str]:
        """The names of the sizes that tracing has not fixed to one value."""
        return {name for root, name in self._names.items() if not self._shape_env.replace(root).is_number}

    def knows(self, expr: Any) -> bool:
        """Whether `expr` follows from the arguments' sizes, rather than from data or strides."""
        return expr.free_symbols <= self._sizes.keys()

    def size(self, number: Any) -> Size:
        """An integer or a condition."""
        if isinstance(number, int):
            return number
        expr = number.node.expr if isinstance(number, SYMBOLIC) else number
        if expr not in self._sizes:
            self._sizes[expr] = self._integer(expr)
        return self._sizes[expr]

    def _integer(self, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr in (sympy.true, sympy.false):
            return int(bool(expr))
        if expr.is_Number and (expr.is_Integer or float(expr).is_integer()):
            return int(expr)
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return sizes.product([self.size(expr.args[0])] * int(expr.args[1]))
        if kind in _ROUNDINGS and (ratio := self._ratio(expr.args[0], rounds_up=kind == "CeilToInt")):
            return _ROUNDINGS[kind](*ratio)
        if kind in floats.ROUNDINGS:
            return floats.Floats(self._builder, self.size).rounded(expr)
        if expr.is_Relational and not all(side.is_integer for side in expr.args):
            return _INTEGER_FUNCTIONS[kind](floats.Floats(self._builder, self.size).compare(*expr.args), 0)
        if kind == "Piecewise" and len(expr.args) == 2 and expr.args[1].cond == sympy.true:
            (chosen, condition), (other, _) = (map(self.size, piece) for piece in expr.args)
            return condition * chosen + (1 - condition) * other
        if kind not in _INTEGER_FUNCTIONS:
            raise Unsupported(f"needs the size {self.shown(expr)}, which devir cannot compute")
        return _INTEGER_FUNCTIONS[kind](*map(self.size, expr.args))

    def _ratio(self, expr: Any, rounds_up: bool) -> tuple[Size, Size] | None:
        """A real number as a fraction, if floating point would round to the same integer."""
        if type(expr).__name__ in ("IntTrueDiv", "FloatTrueDiv") and all(map(floats.is_whole, expr.args)):
            above, below = map(self.size, expr.args)
            if sizes.at_most(0, below):
                return above, below
        factor, rest = expr.as_coeff_Mul()
        exact = Fraction(float(factor))
        near = exact.limit_denominator(1024)
        # Where a multiple of `near` is whole, the product rounds to it unless it errs by half a last place.
        error = exact / near - 1 if near else Fraction(1)
        is_safe_side = not rounds_up and exact > 0 and 0 <= error < 2**-52
        if floats.is_whole(rest) and (abs(error) <= 2**-54 or is_safe_side):
            return near.numerator * self.size(rest), near.denominator
        return None

    def assume(self, condition: Any) -> None:
        """Check, when the program is called, something that export took to be true."""
        self.require(self.size(condition), f"the model was traced for sizes with {self.shown(condition)}")

    def require(self, holds: Size, message: str) -> None:
        if holds in self._checked or sizes.at_most(1, holds):
            return
        self._checked.add(holds)
        names = {value: self._names.get(expr) for expr, value in self._sizes.items() if expr in self._names}
        # What the host computes from floats has no name to show.
        unnamed = {atom for atom in self._builder.graph.opaque if atom.expr not in names}
        involved = sorted(sizes.leaves(holds) - unnamed, key=str)
        found = " and ".join(f"{names.get(atom.expr, atom)} is {{}}" for atom in involved)
        index = self._builder.index
        shown = [index(atom.expr) for atom in involved]
        self._builder.check(
            "sle", index(1), index(holds), f"{message}, but {found}" if found else message, shown
        )

    def shown(self, expr: Any) -> str:
        def name(match: re.Match[str]) -> str:
            symbol = next((each for each in expr.free_symbols if each.name == match[0]), None)
            return match[0] if symbol not in self._sizes else self._names.get(symbol, match[0])

        printer = SymExprPrinter()
        return re.sub(r"\w+", name, printer.doprint(expr))
