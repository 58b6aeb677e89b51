"""What NVIDIA's assembler makes of the attention kernel."""

import pytest

import devir

from support.cuda_cases import build
from support.gpu_kernels import assembled

# The instructions in the main loop of a hand-written CUDA kernel with the same tile, as nvcc compiles it for
# sm_80 and for sm_90.
HAND_WRITTEN = {("bfloat16", 64): (488, 490), ("bfloat16", 128): (727, 727), ("float32", 32): (1497, 1450)}


def kernels_of(dtype, head_size, *mask):
    """For sm_80 and for sm_90."""

    def attend(q, k, v, *mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return q.attention(k, v, *mask, causal=not mask).transpose(1, 2)

    program = devir.compile(build(attend, *[("b", "n", 4, head_size)] * 3, *mask, dtype=dtype))
    return [kernel for each in ("sm_80", "sm_90") for kernel in assembled(program, each).values()]


@pytest.mark.parametrize(("dtype", "head_size"), HAND_WRITTEN)
def test_the_main_loop_is_about_as_short_as_by_hand(dtype, head_size):
    for kernel, count in zip(kernels_of(dtype, head_size), HAND_WRITTEN[dtype, head_size], strict=True):
        assert (kernel.spills, kernel.local_bytes) == (0, 0)
        assert len(kernel.main_loop) <= 1.25 * count


def test_so_is_that_of_float32_whose_scores_take_four_trips_of_an_inner_loop():
    for kernel, count in zip(kernels_of("float32", 64), (2779, 2636), strict=True):
        assert (kernel.spills, kernel.local_bytes) == (0, 0)
        assert len(kernel.main_loop) + 3 * min(map(len, kernel.product_loops)) <= 1.25 * count


@pytest.mark.parametrize(
    ("dtype", "head_size", "mask"), [("float16", 256, []), ("float32", 128, [("n", "n")])]
)
def test_the_most_demanding_kernels_do_not_spill(dtype, head_size, mask):
    kernels = kernels_of(dtype, head_size, *mask)
    assert [(kernel.spills, kernel.local_bytes) for kernel in kernels] == [(0, 0)] * 2
