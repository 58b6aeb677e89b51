"""What NVIDIA's assembler and the emulator's counters say of the kernels for products."""

import functools

import pytest

import devir

from support.cuda_cases import build
from support.gpu_kernels import assembled, bank_conflicts
from support.products import TILES, channels_last_convolution, check, compile_with, gated, linear, normed

convolution = functools.partial(channels_last_convolution, padding=1)

# The instructions in the main loop of a hand-written CUDA kernel with the same tile, as nvcc compiles it for
# sm_80 and for sm_90.
HAND_WRITTEN = {
    ("mma_32x32", "bfloat16", linear): (119, 122),
    ("mma_32x32", "bfloat16", convolution): (157, 162),
    ("mma_32x32", "float32", linear): (325, 335),
    ("mma_64x64", "bfloat16", linear): (137, 144),
    ("mma_64x64", "float32", linear): (589, 548),
    ("mma_128x64", "bfloat16", convolution): (163, 166),
    ("mma_128x128", "bfloat16", linear): (169, 171),
    ("mma_128x128", "bfloat16", convolution): (207, 210),
}
# The default suite takes those that have the fewest registers and instructions to spare.
QUICK = {("mma_64x64", "float32", linear), ("mma_128x128", "bfloat16", convolution)}
SHAPES = {
    linear: [("m", 8200), (1024, 8200), (1024,), ("m", 1024)],
    convolution: [(8, 28, 28, 512), (128, 3, 3, 512)],
}


def kernels_of(function, shapes, method, dtype="bfloat16"):
    """For sm_80 and for sm_90."""
    program = compile_with(build(function, *shapes, dtype=dtype), method)
    found = (assembled(program, architecture).items() for architecture in ("sm_80", "sm_90"))
    return [kernel for kernels in found for name, kernel in kernels if "matmul" in name]


@pytest.mark.parametrize(
    ("method", "dtype", "function"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.soak) for case in HAND_WRITTEN],
)
def test_the_main_loop_is_about_as_short_as_by_hand(method, dtype, function):
    kernels = kernels_of(function, SHAPES[function], method, dtype)
    assert [(kernel.spills, kernel.local_bytes) for kernel in kernels] == [(0, 0)] * 2
    for kernel, count in zip(kernels, HAND_WRITTEN[method, dtype, function], strict=True):
        assert len(kernel.main_loop) <= 1.25 * count


@pytest.mark.soak
@pytest.mark.parametrize(
    ("function", "shapes", "method", "dtype"),
    [
        (normed, [(4, 4096), (4096,), (2048, 4096)], "gemv", "bfloat16"),
        (gated, [("m", "k"), (2048, "k")], "mma_128x64", "float16"),
        (gated, [("m", "k"), (2048, "k")], "mma_64x64", "float32"),
        (convolution, [("b", "h", "w", 64), (256, 3, 3, 64)], "mma_128x128", "bfloat16"),
        (convolution, [("b", "d", "h", "w", 12), (256, 3, 3, 3, 12)], "mma_128x64", "bfloat16"),
        (convolution, [("b", "d", "h", "w", 10), (256, 3, 3, 3, 10)], "mma_64x64", "float32"),
    ],
)
def test_the_most_demanding_kernels_do_not_spill(function, shapes, method, dtype):
    kernels = kernels_of(function, shapes, method, dtype)
    assert [(kernel.spills, kernel.local_bytes) for kernel in kernels] == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("function", "shapes", "method", "dtype"),
    [
        *((linear, [(40, 136), (128, 136), (128,), (40, 128)], tile, "bfloat16") for tile in TILES),
        *((gated, [(40, 72), (128, 72)], tile, "float32") for tile in TILES[:2]),
        (gated, [(40, 72), (128, 72)], "mma_32x32", "float16"),
        (gated, [(40, 24), (128, 24)], "mma_64x64", "float32"),
        (lambda a, b: a.T @ b, [(50, 70), (50, 64)], "mma_64x64", "float16"),
        (convolution, [(1, 6, 6, 12), (64, 3, 3, 12)], "mma_128x64", "float16"),
        (normed, [(2, 512), (512,), (16, 512)], "gemv", "bfloat16"),
    ],
)
def test_shared_memory_has_no_bank_conflicts(function, shapes, method, dtype):
    module = build(function, *shapes, dtype=dtype)
    program = compile_with(module, method)
    with devir.emulate_cuda():
        assert set(bank_conflicts(program, *check(program, module, shapes, dtype)).values()) == {0}
