"""The GPU's attention kernel, on the emulator."""

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.runtime.dtypes import DType

from support.cuda_cases import build
from support.products import launches
from support.programs import TOLERANCES, assert_same, random_array, run

pytestmark = pytest.mark.usefixtures("emulated")


@pytest.fixture
def emulated():
    with devir.emulate_cuda():
        yield


def plain(q, k, v, mask=None):
    return q.attention(k, v, mask)


def causal(q, k, v, mask=None):
    return q.attention(k, v, mask, causal=True)


def arguments_for(shapes, dtype):
    rng = np.random.default_rng(0)
    typed = (shape if isinstance(shape[0], tuple) else (shape, dtype) for shape in shapes)
    return [random_array(rng, shape, DType.of(kind)) for shape, kind in typed]


def compare(program, module, arguments):
    for found, wanted in zip(run(program, *arguments), reference.evaluate(module, *arguments), strict=True):
        assert_same(found, wanted, TOLERANCES[DType.of(wanted.dtype)])


def check(function, shapes, dtype, **options):
    module = build(function, *shapes, dtype=dtype)
    program = devir.compile(module, **options)
    compare(program, module, arguments_for(shapes, dtype))
    return program


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (causal, [(2, 131, 64)] * 3, "bfloat16"),
        (plain, [(2, 3, 23, 40), (2, 1, 70, 40), (2, 1, 70, 24), (23, 70)], "float16"),
        (causal, [(2, 67, 20), (2, 75, 20), (2, 75, 7), ((2, 1, 75), "bool")], "float32"),
        (plain, [(35, 256), (41, 256), (41, 256), ((35, 41), "bool")], "bfloat16"),
        (causal, [(35, 250), (35, 250), (35, 136)], "float32"),
        (plain, [(1, 1), (1, 1), (1, 1)], "float16"),
    ],
)
def test_awkward_sizes_take_one_launch(function, shapes, dtype):
    assert launches(check(function, shapes, dtype)) == 1


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(2, 3, 1, 64), (2, 1, 300, 64), (2, 1, 300, 64), ((300,), "bool")], "bfloat16"),
        ([(2, 8), (2100, 8), (2100, 130)], "float32"),
    ],
)
def test_few_queries_split_their_keys(shapes, dtype):
    assert launches(check(plain, shapes, dtype)) == 2
