"""Symbolic integers, for tensor sizes and for the indices inside kernels.

A `Size` is an int or a polynomial over atoms, in a normal form, so `==` is a sound (not complete) test of
equality. A remainder is written `a - b * (a // b)`, which lets a reshape and its inverse cancel by plain
arithmetic. Divisors are sizes, so they are never negative. Dividing by zero gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from devir.runtime.plan.scalars import floor_divide

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

DEFAULT_EXAMPLE = 64
MAX_TERMS = 100
MAX_LENGTH = 400


class Atom:
    """An integer that is not a polynomial of others."""

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    @property
    def interval(self) -> Interval:
        raise NotImplementedError


@dataclass(frozen=True)
class Symbol(Atom):
    """A size or integer scalar that is known only when the program is called."""

    name: str
    low: float = 0
    high: float = math.inf
    example: int = DEFAULT_EXAMPLE

    def __str__(self) -> str:
        return self.name

    @property
    def interval(self) -> Interval:
        return self.low, self.high


@dataclass(frozen=True)
class Counter(Atom):
    """A loop variable, from 0 up to but not including `extent`."""

    name: str
    extent: Size

    def __str__(self) -> str:
        return self.name

    @property
    def interval(self) -> Interval:
        return 0, max(interval(self.extent)[1] - 1, 0)


@dataclass(frozen=True)
class Call(Atom):
    """`function` is "floordiv", "min" or "max"."""

    function: str
    left: Size
    right: Size

    def __str__(self) -> str:
        if self.function == "floordiv":
            return f"({_grouped(self.left)} // {_grouped(self.right)})"
        return f"{self.function}({self.left}, {self.right})"

    @cached_property
    def interval(self) -> Interval:
        (a, b), (c, d) = interval(self.left), interval(self.right)
        if self.function != "floordiv":
            choose = min if self.function == "min" else max
            return choose(a, c), choose(b, d)
        least, most = max(c, 1), max(d, 1)
        low, high = _floor_ratio(a, most if a >= 0 else least), _floor_ratio(b, least if b >= 0 else most)
        return (low, high) if c > 0 else (min(low, 0), max(high, 0))


class Expr:
    """A polynomial that is not a constant. Arithmetic on it gives an int as soon as the result is one."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until the program is called")

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(m + n, key=str)) if m and n else m + n, c * d)
            for m, c in self.terms.items()
            for n, d in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    @cached_property
    def _text(self) -> str:
        parts = []
        for monomial, factor in ordered_terms(self):
            shown = [] if monomial and abs(factor) == 1 else [str(abs(factor))]
            parts.append(("- " if factor < 0 else "+ ") + "*".join(shown + [str(atom) for atom in monomial]))
        return " ".join(parts).removeprefix("+ ")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        found: set[Atom] = set()
        for atom in atoms(self):
            found |= leaves(atom.left) | leaves(atom.right) if isinstance(atom, Call) else {atom}
        return frozenset(found)

    @cached_property
    def length(self) -> int:
        """How many terms and atoms it has when written out."""
        calls = (atom for atom in atoms(self) if isinstance(atom, Call))
        inner = (side.length for call in calls for side in (call.left, call.right) if isinstance(side, Expr))
        return sum(1 + len(monomial) for monomial in self.terms) + sum(inner)


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def ordered_terms(size: Size) -> list[tuple[Monomial, int]]:
    """The terms in a fixed order, highest degree first."""
    return sorted(terms(size).items(), key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))


def atoms(size: Size) -> Iterator[Atom]:
    return (atom for monomial in terms(size) for atom in monomial)


def leaves(size: Size) -> frozenset[Atom]:
    """The symbols and counters in `size`, at any depth."""
    return size.leaves if isinstance(size, Expr) else frozenset()


def as_atom(size: Size) -> Atom | None:
    atom = next(atoms(size), None)
    return atom if atom is not None and atom.expr == size else None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size).items())


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _choice("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _choice("max", a, b)


def _choice(function: str, a: Size, b: Size) -> Size:
    """Clamping twice is clamping once: max(max(n - 1, 0) - 1, 0) is max(n - 2, 0)."""
    for size, bound in ((a, b), (b, a)):
        for monomial, factor in terms(size).items():
            inner = monomial[0] if len(monomial) == factor == 1 else None
            if isinstance(inner, Call) and inner.function == function:
                rest = size - inner.expr
                for dropped, kept in ((inner.left, inner.right), (inner.right, inner.left)):
                    gap = bound - (dropped + rest)
                    if isinstance(gap, int) and (gap >= 0 if function == "max" else gap <= 0):
                        return FUNCTIONS[function](kept + rest, bound)
    return Call(function, *sorted((a, b), key=str)).expr


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, int) and (isinstance(a, int) or b == 0):
        return floor_divide(a, b) if isinstance(a, int) else 0
    if isinstance(b, int) and b < 0:
        return floordiv(-a, -b)
    quotient, rest = _divide(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return quotient
    if rest == -1:
        return quotient - 1
    inner = as_atom(rest)
    if isinstance(inner, Call) and inner.function == "floordiv":
        return quotient + floordiv(inner.left, inner.right * b)
    # (g*high + low) // (g*c) is high // c when low lies in [0, g).
    for common in _common_factors(rest, b):
        high, low = _divide(rest, common)
        if at_most(0, low) and at_most(low + 1, common):
            return quotient + floordiv(high, _divide(b, common)[0])
    return quotient + Call("floordiv", rest, b).expr


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"floordiv": floordiv, "min": minimum, "max": maximum}


def substitute(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """`size` with each symbol and counter replaced."""

    def rebuilt(atom: Atom) -> Size:
        if isinstance(atom, Call):
            return FUNCTIONS[atom.function](substitute(atom.left, replace), substitute(atom.right, replace))
        return replace(atom)

    if isinstance(size, int):
        return size
    return total(factor * product(map(rebuilt, monomial)) for monomial, factor in size.terms.items())


def example(size: Size) -> int:
    """The value at the symbols' example sizes, for use in heuristics."""
    value = substitute(size, lambda atom: atom.example if isinstance(atom, Symbol) else 0)
    assert isinstance(value, int)
    return value


def coefficient(size: Size, counter: Atom) -> Size | None:
    """How much `size` grows with each step of `counter`, or None if that is not constant."""
    found = []
    for monomial, factor in terms(size).items():
        others = tuple(atom for atom in monomial if atom != counter)
        if len(monomial) - len(others) > 1 or any(counter in leaves(atom.expr) for atom in others):
            return None
        if len(others) < len(monomial):
            found.append((others, factor))
    return _collect(found)


def interval(size: Size) -> Interval:
    low: float = 0
    high: float = 0
    for monomial, factor in terms(size).items():
        span: Interval = (factor, factor)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in atom.interval]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    return low, high


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b is certain."""
    gap = b - a
    if isinstance(gap, int) or interval(gap)[0] >= 0:
        return interval(gap)[0] >= 0
    least = _extreme(gap, upper=False)
    if least is None:
        return False
    # Counting each symbol from its lower bound shows, for one, that s*t - s >= 0 when t >= 1.
    shifted = total(
        factor * product(map(_from_lower_bound, monomial)) for monomial, factor in terms(least).items()
    )
    return interval(least)[0] >= 0 or interval(shifted)[0] >= 0


def is_manageable(size: Size) -> bool:
    """A few operations can multiply out to an expression of any length."""
    is_short = isinstance(size, int) or (len(size.terms) <= MAX_TERMS and size.length <= MAX_LENGTH)
    return is_short and all(-(2**63) <= factor < 2**63 for factor in terms(size).values())


def _collect(items: Iterable[tuple[Monomial, int]]) -> Size:
    summed: dict[Monomial, int] = {}
    for monomial, factor in items:
        summed[monomial] = summed.get(monomial, 0) + factor
    summed = {monomial: factor for monomial, factor in summed.items() if factor}
    return Expr(summed) if any(summed) else summed.get((), 0)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"


def _floor_ratio(a: float, b: float) -> float:
    return a if math.isinf(a) else a // b


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """A quotient and remainder with a == quotient * b + remainder, by b's leading term."""
    lead, lead_factor = ordered_terms(b)[0]
    quotient = _collect(
        (rest, factor // lead_factor)
        for monomial, factor in terms(a).items()
        if (rest := _without(monomial, lead)) is not None and (factor % lead_factor == 0 or not monomial)
    )
    remainder = a - quotient * b
    return (quotient, remainder) if len(terms(remainder)) <= len(terms(a)) else (0, a)


def _common_factors(a: Size, b: Size) -> Iterator[Size]:
    if len(terms(b)) != 1:
        return
    ((divisor, divisor_factor),) = terms(b).items()
    for monomial, factor in ordered_terms(a):
        shared = tuple(atom for atom in dict.fromkeys(divisor) if atom in monomial)
        common = _collect([(shared, math.gcd(factor, divisor_factor))])
        if common not in (1, b):
            yield common


def _from_lower_bound(atom: Atom) -> Size:
    if isinstance(atom, Symbol) and atom.low > 0:
        return Symbol(atom.name, 0, atom.high - atom.low).expr + int(atom.low)
    return atom.expr


def _extreme(size: Size, upper: bool) -> Size | None:
    """A bound on `size` over all values of its counters, in terms of the symbols alone."""
    bounds = []
    for monomial, factor in terms(size).items():
        varies = [any(isinstance(leaf, Counter) for leaf in leaves(atom.expr)) for atom in monomial]
        if any(varies) and len(monomial) > 1 and any(atom.interval[0] < 0 for atom in monomial):
            return None
        bound: Size = factor
        for atom, varying in zip(monomial, varies, strict=True):
            part = _atom_extreme(atom, upper == (factor > 0)) if varying else atom.expr
            if part is None:
                return None
            bound = bound * part
        bounds.append(bound)
    return total(bounds)


def _atom_extreme(atom: Atom, upper: bool) -> Size | None:
    if isinstance(atom, Counter):
        return _extreme(atom.extent - 1, upper) if upper else 0
    assert isinstance(atom, Call)
    left, right = _extreme(atom.left, upper), _extreme(atom.right, upper)
    if left is None or right is None or (atom.function == "floordiv" and right != atom.right):
        return None
    return FUNCTIONS[atom.function](left, right)
