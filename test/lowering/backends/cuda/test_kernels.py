"""Generated kernels give the reference's answers on emulated GPUs."""

import functools
import os

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes
from devir.runtime import plan
from devir.runtime.dtypes import DType

from support.awkward import assert_same_bits, awkward_values
from support.cuda_cases import CASES, GPU, build
from support.programs import TOLERANCES, assert_same, random_program, run

SEEDS = range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "20")))


@pytest.fixture(autouse=True, scope="module")
def emulated():
    with devir.emulate_cuda(count=2):
        yield


def steps(program, kind):
    return [step for step in program.plan.flat_steps() if isinstance(step, kind)]


def check(program, module, *arguments):
    for found, wanted in zip(run(program, *arguments), reference.evaluate(module, *arguments), strict=True):
        assert_same(found, wanted, TOLERANCES.get(DType.of(wanted.dtype), 0))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_kernel(name):
    case = CASES[name]
    for arguments in case.calls():
        check(case.program, case.module, *arguments)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    case = random_program(seed, [GPU] if seed % 2 else ["cpu", GPU, "cuda:1"])
    program = devir.compile(case.module, device=GPU if seed % 2 else None)
    case.check(functools.partial(run, program))


@pytest.mark.parametrize("name", ["softmax in parts", "embedding", "layer norm"])
def test_lowered_ir_prints_parses_and_runs(name):
    case = CASES[name]
    module = case.module.clone()
    run_passes(module, pipeline(module, placement_passes()), [verify_each])
    assert "gpu.func" in str(module)
    printed = Module(reader.parse(str(module)).mlir, module.weights)
    check(devir.compile(printed), case.module, *next(case.calls()))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int8", "int64"])
def test_exact_ops_have_the_bits_of_the_cpu(dtype):
    def exact(x, y):
        y = x.builder.where(y.eq(0), 3, y)
        return (
            x * y + x,
            x / y,
            x.maximum(y).floor(),
            x % y,
            x.abs().sqrt(),
            x.cast("float16"),
            x.cast("int32"),
        )

    values = awkward_values(DType[dtype])
    x, y = (np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(values, values))
    module = build(exact, x.shape, y.shape, dtype=dtype)
    on_cpu = devir.compile(str(module).replace(GPU, "cpu"))
    for found, wanted in zip(run(devir.compile(module), x, y), on_cpu(x, y), strict=True):
        assert_same_bits(found.numpy(), wanted)


def test_identical_regions_share_a_kernel():
    program = devir.compile(build(lambda x, y: (x.sum(1), y.sum(1)), (4, 8), (4, 8)))
    first, second = steps(program, plan.Launch)
    assert first.kernel == second.kernel


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, y: x.gather(y), 2**40, "index out of range"),
        (lambda x, y: x.gather(y).sum(), -1, "index out of range"),
        (lambda x, y: x // y, 0, "integer division by zero"),
    ],
)
def test_bad_data_is_an_error_and_the_program_stays_usable(function, bad, message):
    module = build(function, (8,), (8,), dtype="int64")
    program, x, y = devir.compile(module), np.arange(8), np.ones(8, np.int64)
    with pytest.raises(devir.Error, match=message):
        run(program, x, np.where(x == 5, bad, y))[0].numpy()
    check(program, module, x, y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "uint8", "int64", "bool"])
def test_a_rank_0_cpu_tensor_goes_by_value(dtype):
    builder = devir.Builder()
    x, scale = builder.input("x", (2, 2), dtype, GPU), builder.input("scale", (), dtype, "cpu")
    with builder.on(GPU):
        module = builder.finish(x * scale)
    program = devir.compile(module)
    assert steps(program, plan.ReadScalar) and not steps(program, plan.Copy)
    values = awkward_values(DType[dtype])
    for value in values[-3:]:
        arguments = np.resize(values, (2, 2)), np.asarray(value)
        assert_same_bits(run(program, *arguments)[0].numpy(), reference.evaluate(module, *arguments)[0])


def test_a_rank_0_cpu_tensor_reaches_a_product_and_the_results():
    builder = devir.Builder()
    x, scale = builder.input("x", (1, 3), device=GPU), builder.input("scale", (), device="cpu")
    moved = scale.to(GPU)
    with builder.on(GPU):
        module = builder.finish(moved.reshape(1, 1) @ x, x + moved, moved)
    check(devir.compile(module), module, np.ones((1, 3), np.float32), np.array(2.5, np.float32))


def test_a_loop_counts_past_2_to_the_31():
    count = 2**31 + 1000
    module = build(lambda x: (x.builder.iota([count]) * x).amax(), (), dtype="int64")
    assert run(devir.compile(module), np.array(3))[0].numpy() == 3 * (count - 1)
