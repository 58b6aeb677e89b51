"""The error of the vector functions, in units in the last place. docs/internals/cpu.md lists these bounds."""

import itertools
import math

import numpy as np
import pytest

import devir

BOUNDS = {"exp": 1.5, "log": 1.5, "log1p": 2, "expm1": 4, "sin": 2, "cos": 2, "tanh": 6, "erf": 7}
BOUNDS |= dict.fromkeys(["tan", "asin", "acos", "atan"], 4)
BOUNDS |= dict.fromkeys(["exp2", "log2", "log10", "sinh", "cosh", "asinh", "acosh", "atanh"], 1)
EXACT = {"erf": np.vectorize(math.erf)}
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]


def ulps(name, *inputs):
    b, dtype = devir.Builder(), inputs[0].dtype
    first, *others = (b.input(f"x{at}", ["n"], dtype) for at in range(len(inputs)))
    program = devir.compile(b.finish(getattr(first, name)(*others)))
    wide = np.float64 if dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        actual, exact = (
            program(*inputs),
            (EXACT.get(name) or getattr(np, name))(*(x.astype(wide) for x in inputs)),
        )
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
        return np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))


def arguments(dtype):
    bits = 8 * np.dtype(dtype).itemsize
    every_magnitude = (np.arange(261_000, dtype=f"uint{bits}") * (2**bits // 261_001)).view(dtype)
    return np.concatenate(
        [every_magnitude, np.linspace(-10, 10, 200_001, dtype=dtype), np.array(SPECIAL, dtype)]
    )


@pytest.mark.parametrize("name", BOUNDS)
def test_error(name):
    assert ulps(name, arguments(np.float32)).max() <= BOUNDS[name]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_error_in_float64(name):
    assert ulps(name, np.concatenate([arguments(np.float64), np.linspace(-750, 750, 10_001)])).max() <= 3


@pytest.mark.parametrize(("name", "bound"), [("pow", 1), ("atan2", 4), ("fmod", 0)])
def test_error_of_two_arguments(name, bound):
    x, pairs = arguments(np.float32), np.array(list(itertools.product(SPECIAL, repeat=2)), np.float32)
    x = x[~np.isnan(x)]
    y = np.random.default_rng(0).permutation(x)
    assert (
        ulps(name, np.concatenate([x, x, pairs[:, 0]]), np.concatenate([y, y.round(), pairs[:, 1]])).max()
        <= bound
    )
