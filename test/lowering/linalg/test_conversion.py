"""Upstream MLIR as a second oracle: what it makes of the conversion agrees with devir."""

import contextlib
import functools
import os

import numpy as np
import pytest
import torch

import devir
from devir.dialect import reference
from devir.dialect.constants import convert
from devir.dialect.definition.op import OPS
from devir.dialect.ops.pointwise.base import Pointwise
from devir.runtime.dtypes import DType

from support.programs import assert_same, random_array, random_program, run
from support.upstream import upstream_program

SEEDS = range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "60")) // 2)
# The first two need a dtype, the third a condition, and the math dialect lacks the last.
POINTWISE = [
    op
    for op in OPS.values()
    if issubclass(op, Pointwise) and op.name not in ("cast", "bitcast", "checked", "lgamma")
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    case = random_program(seed, ("cpu", "cuda:0") if seed % 2 else ("cpu",))
    case.check(upstream_program(devir.to_ir(case.module, device="cpu") if seed % 3 == 0 else case.module))


@pytest.mark.parametrize(
    "dtype", [DType.float32, DType.bfloat16, DType.float16, DType.uint8, DType.int64], ids=str
)
def test_every_pointwise_op_and_cast(dtype):
    b, data = devir.Builder(), convert(np.array([0.25, 0.5, 1, 3, -2, 7, 200]), dtype)
    x = b.input("x", data.shape, dtype)
    y = b.where(x.eq(0), 1, x).cast(dtype)
    results = [x.cast(other) for other in DType]
    for op in POINTWISE:
        first, *others = {1: [x], 2: [x[:, None], y], 3: [x[:, None] > 1, x[:, None], y]}[op.arity]
        with contextlib.suppress(devir.CompileError):  # not defined on this dtype
            results.append(getattr(first, op.name)(*others))
    module = b.finish(*results)
    for found, wanted in zip(upstream_program(module)(data), reference.evaluate(module, data), strict=True):
        if DType.of(wanted.dtype).is_float:
            assert found.dtype == wanted.dtype
            bound = {2: 2.0**-7, 4: 1e-6, 8: 0}[wanted.itemsize]
            np.testing.assert_allclose(
                *(convert(each, DType.float64) for each in (found, wanted)), bound, bound
            )
        else:
            assert_same(found, wanted)


def test_sorting_and_scanning_with_ties_and_nans():
    b, data = devir.Builder(), np.array([[2, np.nan, -0.0, 2, 0, np.nan, -np.inf]] * 2, np.float32)
    x = b.input("x", ("n", "m"))
    module = b.finish(x.argsort(), x.argsort(descending=True), x.argsort(0), x.scan(1, "maximum"), x.scan(0))
    for found, wanted in zip(upstream_program(module)(data), reference.evaluate(module, data), strict=True):
        assert_same(found, wanted)


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 32)
        make = functools.partial(
            torch.nn.TransformerEncoderLayer, 32, 4, 64, activation="gelu", batch_first=True
        )
        self.layers = torch.nn.Sequential(make(), make())

    def forward(self, ids):
        return self.layers(self.embedding(ids))


def test_a_small_transformer_on_two_devices_with_a_symbolic_length():
    torch.manual_seed(0)
    model, length = Transformer().eval(), torch.export.Dim("length", max=64)
    module = devir.to_ir(
        model,
        (torch.ones(2, 5, dtype=torch.int64),),
        dynamic_shapes=({1: length},),
        device_map={"layers.1": "cuda:0"},
    )
    assert "devir.copy" in str(module)
    upstream, rng = upstream_program(module), np.random.default_rng(0)
    with devir.emulate_cuda(count=1):
        program = devir.compile(module)
        for shape in ((2, 3), (2, 17)):
            ids = random_array(rng, shape, DType.int64) + 8
            assert_same(upstream(ids)[0], np.asarray(run(program, ids)[0]), 2e-5)
