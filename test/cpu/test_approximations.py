"""The error of the float32 polynomials, in units in the last place. docs/cpu.md lists these bounds."""

import math

import numpy as np
import pytest

import devir

BOUNDS = {"exp": 1.5, "log": 1.5, "log1p": 2, "expm1": 4, "sin": 2, "cos": 2, "tanh": 6, "erf": 7}
EXACT = {"erf": np.vectorize(math.erf)}


def ulps(name, x):
    b = devir.Builder()
    program = devir.compile(b.finish(getattr(b.input("x", ["n"]), name)()))
    with np.errstate(all="ignore"):
        actual, exact = program(x), (EXACT.get(name) or getattr(np, name))(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    return np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))


@pytest.mark.parametrize("name", BOUNDS)
def test_error(name):
    every_magnitude = np.arange(0, 2**32, 16411, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_magnitude, np.linspace(-10, 10, 200_001, dtype=np.float32)])
    assert ulps(name, x).max() <= BOUNDS[name]
