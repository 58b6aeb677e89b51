"""Kernels that store more than one value."""

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.runtime.dtypes import DType

from support.programs import assert_same, random_array, run

DEVICES = ["cpu", "cuda:0"]


@pytest.fixture(autouse=True)
def gpu():
    with devir.emulate_cuda(count=1):
        yield


def launches(build, device, shape=(37, 48), dtype=DType.float32, symbolic=False):
    """How many launches `build(b, x, y)` takes, once its results are found to be right."""
    b, rng = devir.Builder(), np.random.default_rng(0)
    sizes = [b.size(f"n{at}", min=1, example=size) if symbolic else size for at, size in enumerate(shape)]
    with b.on(device):
        module = b.finish(*build(b, *(b.input(name, sizes, dtype, device) for name in "xy")))
    program, arrays = devir.compile(module), [random_array(rng, shape, dtype) for _ in "xy"]
    for found, wanted in zip(run(program, *arrays), reference.evaluate(module, *arrays), strict=True):
        assert_same(found, wanted, 1e-5 if dtype is DType.float32 else 2e-2)
    return len(program.profile(*(devir.tensor(x, device=device) for x in arrays)).kernels)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "dtype", "symbolic"),
    [((37, 48), DType.float32, False), ((5, 301), DType.bfloat16, False), ((7, 130), DType.float32, True)],
)
@pytest.mark.parametrize("norm", ["layer_norm", "softmax"])
def test_a_norm_also_stores_its_input(device, shape, dtype, symbolic, norm):
    assert launches(lambda b, x, y: (s := x + y, getattr(s, norm)()), device, shape, dtype, symbolic) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_residual_stream_takes_one_launch_for_each_norm(device):
    def build(b, x, y):
        for _ in range(3):
            x = x + y
            y = x.layer_norm().scan(0)
        return x, y

    assert launches(build, device) == 6


def test_a_reduction_in_parts_stores_both_in_its_last_launch():
    assert launches(lambda b, x, y: (s := x + y, s - s.amax()), "cuda:0", (1, 40_000)) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_further_results_must_have_one_type(device):
    assert launches(lambda b, x, y: (s := x + y, t := s * y, t > 0), device) == 1
    assert launches(lambda b, x, y: (s := x + y, t := s > 0, t ^ (y > 0)), device) == 2


def test_a_gemm_stores_its_result_before_and_after_an_activation():
    weight = random_array(np.random.default_rng(1), (48, 48), DType.float32)
    assert launches(lambda b, x, y: (s := x @ b.constant(weight) + y, s.tanh()), "cpu") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_that_is_read_earlier_or_transposed_keeps_its_own_kernel(device):
    assert launches(lambda b, x, y: ((s := x + y).scan(1), s * y), device) == 3
    assert launches(lambda b, x, y: (s := x + y, -s.T), device) == 2
