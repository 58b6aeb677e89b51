"""The emulator's counts of bytes and bank conflicts."""

import numpy as np
import pytest

import devir
from devir.lowering.backends.cuda.warp import instructions
from devir.runtime.cuda.emulator.state import LOG_ROWS
from devir.runtime.dtypes import DType

from support.cuda_cases import CASES, build
from support.gpu_kernels import Planted, bank_conflicts


def traffic(access, offset, threads=32, blocks=1):
    """`access` is given the code, a pointer to the lane's `offset` in shared memory, and one to an input."""

    def body(code, _, source):
        access(code, code.shared(DType.uint8, 1 << 16) + offset(code.thread()), source)

    return Planted(body, *[np.zeros(16, np.uint8)] * 2, threads=threads).traffic(blocks)


def clear(at, nbytes, alignment):
    at.store(at.code.constant(0, DType.uint8).spread(nbytes), alignment=alignment)


@pytest.mark.parametrize(
    ("nbytes", "stride", "conflicts"),
    [
        *((1, 1, 0), (2, 2, 0), (2, 128, 31)),
        *((4, 4, 0), (4, 8, 1), (4, 128, 31), (4, 132, 0)),
        *((8, 8, 0), (8, 16, 2), (8, 128, 30)),
        *((16, 16, 0), (16, 32, 4), (16, 128, 28), (16, 144, 0)),
    ],
)
def test_strided_accesses(nbytes, stride, conflicts):
    found = traffic(lambda code, at, _: clear(at, nbytes, nbytes), lambda lane: lane * stride)
    assert (found.bank_conflicts, found.global_bytes) == (conflicts, 0)


def test_lanes_may_read_the_same_word():
    def read(code, at, _):
        code.exchange(at[0], 1)

    assert traffic(read, lambda lane: lane // 16 * 128).bank_conflicts == 1


def test_a_wide_access_with_little_alignment_is_several():
    assert traffic(lambda code, at, _: clear(at, 16, 4), lambda lane: lane * 16).bank_conflicts == 12


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_swizzle_frees_ldmatrix_of_conflicts(count):
    def load(code, at, _):
        instructions.load_matrices(at, count)

    assert traffic(load, lambda lane: lane * 128).bank_conflicts == 7 * count
    assert traffic(load, lambda lane: lane * 128 + (lane & 7) * 16).bank_conflicts == 0


def test_a_copy_counts_the_bytes_that_it_reads():
    def copy(code, at, source):
        instructions.copy_async(at, source, valid=code.thread() < 5)

    found = traffic(copy, lambda lane: lane * 64)
    assert (found.bank_conflicts, found.global_bytes) == (4 * 3, 5 * 16)


def test_each_pass_of_a_loop_counts_in_each_warp_and_block_even_past_the_log():
    passes = LOG_ROWS // 300

    def store(code, at, _):
        with code.loop(0, passes) as number:
            at.to(DType.int32)[number & 1] = 0

    assert traffic(store, lambda thread: thread * 8, threads=64, blocks=5).bank_conflicts == passes * 2 * 5


def test_profile_has_the_counts_of_emulated_kernels_only():
    x, case = np.ones((8, 8), np.float64), CASES["softmax by a block"]
    with devir.emulate_cuda():
        gpu = devir.compile(build(lambda x: -x, (8, 8), dtype="float64"))
        (kernel,) = gpu.profile(devir.tensor(x, "cuda:0")).kernels
        arguments = [devir.tensor(each, "cuda:0") for each in next(case.calls())]
        assert set(bank_conflicts(case.program, *arguments).values()) == {0}
    assert (kernel.global_bytes, kernel.bank_conflicts) == (2 * x.nbytes, 0)
    builder = devir.Builder()
    (kernel,) = (
        devir.compile(builder.finish(-builder.input("x", (8, 8), "float64", "cpu"))).profile(x).kernels
    )
    assert (kernel.global_bytes, kernel.bank_conflicts) == (None, None)
