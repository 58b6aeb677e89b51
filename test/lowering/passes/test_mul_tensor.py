"""`mul_tensor`, and the `mul` and `full` that replace it, equal eager PyTorch bit for bit."""

import itertools
import math

import numpy as np
import pytest
import torch

import devir
from devir.dialect.ops.pointwise.arithmetic import MulTensor
from devir.dialect.reference import evaluate
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.passes.normalize.replace_mul_tensor_with_mul_and_full import (
    ReplaceMulTensorWithMulAndFull,
)
from devir.runtime.dtypes import DType

from support.awkward import assert_same_bits, awkward_values, host_array, torch_tensor

SCALARS = [
    *(True, False, 0, 1, -1, 3, 300, -129, 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)),
    *(0.0, -0.0, 2.5, 0.1, 1 / 3, 1e-8, 1e-45, 70000.0, 1e39, -1e308, math.inf, math.nan),
]


def products(dtype, constant):
    """A module of every product, its arguments, and eager's answers."""
    vector = awkward_values(dtype)
    arrays = [vector, np.array(vector[3 % len(vector)])]
    builder = devir.Builder()
    tensors = [builder.input(f"x{array.ndim}", array.shape, dtype) for array in arrays]
    scalars = (
        SCALARS if constant else [builder.scalar_input(f"s{at}", type(s)) for at, s in enumerate(SCALARS)]
    )
    results, expected = [], []
    for (tensor, array), (scalar, number) in itertools.product(
        zip(tensors, arrays, strict=True), zip(scalars, SCALARS, strict=True)
    ):
        results += [tensor.mul_tensor(scalar), tensor.builder.pointwise(MulTensor(), scalar, tensor)]
        expected += [host_array(torch_tensor(array) * number), host_array(number * torch_tensor(array))]
    return builder.finish(*results), arrays + ([] if constant else SCALARS), expected


def check(results, expected):
    for position, (result, answer) in enumerate(zip(results, expected, strict=True)):
        assert_same_bits(result, answer, f"times {SCALARS[position // 2 % len(SCALARS)]}")


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_scalars(dtype, constant):
    module, arguments, expected = products(dtype, constant)
    check(evaluate(module, *arguments), expected)
    check(devir.compile(module)(*arguments), expected)
    run_passes(module, [ReplaceMulTensorWithMulAndFull()], [verify_each])
    assert '"devir.mul_tensor"' not in str(module)
    assert str(module).count('"devir.full"') == len(expected)
    check(evaluate(module, *arguments), expected)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_two_tensors(dtype):
    row = awkward_values(dtype)
    column = row[:, None]
    builder = devir.Builder()
    module = builder.finish(
        builder.input("a", column.shape, dtype).mul_tensor(builder.input("b", row.shape, dtype))
    )
    run_passes(module, [ReplaceMulTensorWithMulAndFull()], [verify_each])
    assert '"devir.mul"' in str(module)
    assert_same_bits(
        *evaluate(module, column, row), host_array(torch.mul(torch_tensor(column), torch_tensor(row)))
    )
