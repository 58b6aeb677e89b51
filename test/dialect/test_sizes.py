"""Symbolic sizes against plain integers, on seeded random expressions."""

import operator
import random

import pytest

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.parse import parse_size
from devir.dialect.symbolic.sizes import Counter, Symbol

N, M, K, SIGNED = Symbol("n"), Symbol("m", 1, 6), Symbol("k", 2), Symbol("s", -5, 5)
ROW, COLUMN = Counter("i", K.expr), Counter("j", M.expr * 4)
ATOMS = {atom.name: atom for atom in (N, M, K, SIGNED, ROW, COLUMN)}
DIVISORS = [2, 3, 4, 8, M.expr, K.expr, 4 * M.expr, M.expr * K.expr, N.expr + 1, K.expr - 1, M.expr + K.expr]
# Each as it applies to sizes and to integers.
OPERATIONS = [(operator.add,) * 2] * 2 + [
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (sizes.minimum, min),
    (sizes.maximum, max),
]
DIVISIONS = [(operator.floordiv,) * 2, (operator.mod,) * 2, (sizes.ceildiv, lambda a, b: -(-a // b))]


def random_point(rng):
    point = {N: rng.randrange(9), M: rng.randint(1, 6), K: rng.randint(2, 9), SIGNED: rng.randint(-5, 5)}
    return point | {ROW: rng.randrange(point[K]), COLUMN: rng.randrange(4 * point[M])}


def at(size, points):
    return [sizes.substitute(size, point.__getitem__) for point in points]


def random_size(rng, points, depth):
    """An expression, and its value at each point as integer arithmetic gives it."""
    if depth == 0:
        size = rng.choice([rng.randint(-4, 9), *(atom.expr for atom in ATOMS.values())])
        return size, at(size, points)
    left, lefts = random_size(rng, points, depth - 1)
    if rng.random() < 0.4:
        (symbolic, plain), right = rng.choice(DIVISIONS), rng.choice(DIVISORS)
        rights = at(right, points)
    else:
        symbolic, plain = rng.choice(OPERATIONS)
        right, rights = random_size(rng, points, rng.randrange(depth))
    return symbolic(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed):
    rng = random.Random(seed)
    for _ in range(100):
        points = [random_point(rng) for _ in range(8)]
        (a, values), (b, others) = (random_size(rng, points, rng.randint(1, 3)) for _ in range(2))
        assert at(a, points) == values, a
        assert at(parse_size(str(a), lambda name: ATOMS[name].expr), points) == values, a
        low, high = sizes.interval(a)
        assert low <= min(values) and max(values) <= high, a
        assert not sizes.at_most(a, b) or all(map(operator.le, values, others)), (a, b)


def test_clamps_of_clamps():
    rng = random.Random(0)
    points = [random_point(rng) for _ in range(30)]
    for _ in range(200):
        size, values = random_size(rng, points, 0)
        for _ in range(4):
            (symbolic, plain), shift = rng.choice(OPERATIONS[-2:]), rng.randint(-2, 2)
            bound, bounds = random_size(rng, points, 0)
            size, values = symbolic(size + shift, bound), [*map(plain, (x + shift for x in values), bounds)]
        assert at(size, points) == values, size


def test_a_reshape_and_its_inverse_cancel():
    flat = ROW.expr * 4 * M.expr + COLUMN.expr
    assert (flat // (4 * M.expr), flat % (4 * M.expr)) == (ROW.expr, COLUMN.expr)


@pytest.mark.parametrize("text", ["", "n ** 2", "n / 2", "1.5", "f(n)", "n.real", "-" * 5000 + "n", "9" * 30])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="size"):
        parse_size(text, lambda name: N.expr)
