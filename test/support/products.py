"""Products on a GPU whose method a test can choose."""

import numpy as np

import devir
from devir.dialect import reference
from devir.dialect.definition.codec import CODECS
from devir.dialect.ops.structure import SCHEDULE
from devir.lowering.framework.manager import run_passes
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes
from devir.runtime.dtypes import DType

from support.programs import TOLERANCES, assert_same, random_array, run

TILES = ("mma_32x32", "mma_64x64", "mma_128x64", "mma_128x128")


def linear(x, weight, bias, residual):
    return (x.matmul(weight.T, rounded=False) + bias).cast(x.dtype) + residual


def gated(x, weight):
    both = x @ weight.T
    half = both.shape[-1] // 2
    return both[..., :half].tanh() * both[..., half:]


def normed(x, gain, weight):
    return gated(x.layer_norm() * gain, weight)


def compile_with(module, method, **options):
    """With `method` written in the schedule of each product on a GPU."""
    lowered = module.clone()
    passes = pipeline(lowered, placement_passes())
    cut = [each.name for each in passes].index("schedule-kernels")
    run_passes(lowered, passes[:cut])
    with lowered.editing():
        for operation in lowered.entry().entry_block:
            if "packed_matmul" in str(operation) and "cuda" in str(operation.results[0].type):
                operation.attributes[SCHEDULE] = CODECS["Options"].write({"method": method})
    run_passes(lowered, passes[cut:])
    return devir.compile(lowered, **options)


def check(program, module, shapes, dtype):
    """Runs it on random arguments, and gives those."""
    rng = np.random.default_rng(0)
    arguments = [random_array(rng, shape, DType.of(dtype)) for shape in shapes]
    for found, wanted in zip(run(program, *arguments), reference.evaluate(module, *arguments), strict=True):
        assert_same(found, wanted, TOLERANCES[DType.of(wanted.dtype)])
    return [devir.tensor(each, "cuda:0") for each in arguments]


def launches(program):
    """How many kernels run at the example sizes."""
    return program.explain().devices["cuda:0"].kernels


def channels_last_convolution(x, weight, **options):
    first, last = (0, -1, *range(1, x.rank - 1)), (0, *range(2, x.rank), 1)
    return x.permute(first).convolution(weight.permute(first), **options).relu().permute(last)
