"""The emulator catches bugs that are planted in kernels."""

import dataclasses
import mmap
import re

import numpy as np
import pytest

import devir
from devir.lowering.backends.cuda.function import THREADS
from devir.runtime.cuda.driver.interface import Geometry
from devir.runtime.cuda.emulator.kernels import Kernels
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.plan import Launch

from support.cuda_cases import CASES, build
from support.gpu_kernels import Planted, cuda_code, lowered
from support.mixed_devices import rebuilt
from support.programs import run


def answer(program, *arguments):
    with devir.emulate_cuda(count=2):
        return run(program, *arguments)[0].numpy()


@pytest.mark.parametrize("removed", range(3))
def test_a_missing_barrier(removed):
    case = CASES["softmax by a block"]
    parts = str(lowered(case.module)).split("gpu.barrier")
    text = "gpu.barrier".join(parts[: removed + 1]) + "gpu.barrier".join(parts[removed + 1 :])
    with pytest.raises(devir.Error, match=r"kernel k0_\w+, block 0, thread \d+: .* a barrier is missing"):
        answer(devir.compile(text), *next(case.calls()))


def test_a_pointer_from_the_wrong_device():
    program = devir.compile(build(lambda x: -x, (4,)))
    steps = [
        dataclasses.replace(step, device=Device.of("cuda:1")) if isinstance(step, Launch) else step
        for step in program.plan.steps
    ]
    with pytest.raises(devir.Error, match=r"kernel k0_neg.*0x[0-9a-f]+.*cuda:0"):
        answer(rebuilt(program, steps=tuple(steps)), np.ones(4, np.float32))


def test_an_overrun_into_the_next_buffer_of_an_arena():
    def chain(x):
        first = x.scan(0).exp()
        return (first @ x) @ first

    host, kernels = str(lowered(build(chain, (8, 8)))).split("gpu.module")
    before, name, kernel = re.split(r"(gpu.func @k\d+_exp)", kernels)
    kernel, count = re.subn(r"constant 16 : i64", "constant 17 : i64", kernel)
    kernels = before + name + kernel
    assert count and "devir_host.view" in host
    with pytest.raises(
        devir.Error, match=r"k\d+_exp.* read of 16 bytes at 0x\w+ is out of bounds.* 256 of its input 0"
    ):
        answer(devir.compile(f"{host}gpu.module{kernels}"), np.ones((8, 8), np.float32))


def launch(body, blocks=1):
    """Runs a kernel whose result and input each have an int32 for every thread of a block."""
    return Planted(body, *[np.arange(THREADS, dtype=np.int32)] * 2).run(blocks)


def test_threads_meet_at_barriers_and_shuffles():
    def reverse_and_swap(code, result, source):
        thread, shared = code.thread(), code.shared(DType.int32, THREADS)
        shared[thread] = source[thread]
        code.barrier()
        result[thread] = code.exchange(shared[THREADS - 1 - thread], 1)

    np.testing.assert_array_equal(launch(reverse_and_swap), THREADS - 1 - (np.arange(THREADS) ^ 1))


def test_each_block_finds_shared_memory_poisoned():
    def read_then_write(code, result, _):
        thread, shared = code.thread(), code.shared(DType.int32, THREADS)
        result[thread] = shared[thread]
        shared[thread] = 7

    assert set(launch(read_then_write, blocks=2)) == {-1}


def only_first(count, action):
    def body(code, result, source):
        with code.when(code.thread() < count):
            action(code, result, source)

    return body


def two_barriers(code, *_):
    for condition in (code.thread() < 64, code.thread() >= 64):
        with code.when(condition):
            code.barrier()


def shuffle(code, result, source):
    result[code.thread()] = code.exchange(source[0], 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (only_first(5, lambda code, *_: code.barrier()), "thread 5: it reached the end, while .* a barrier"),
        (only_first(32, lambda code, *_: code.barrier()), "it reached the end, while .* a barrier"),
        (two_barriers, "it reached a barrier, while others wait at another"),
        (only_first(40, shuffle), "thread 40: it reached the end, while others wait at a warp-wide"),
        (
            lambda code, result, _: result.__setitem__(code.thread() + 1, 0),
            "thread 255: a write .* 1024 of its result",
        ),
        (
            lambda code, result, source: result.store(source[-1]),
            "out of bounds: that is offset -4 of its input 0",
        ),
        (lambda code, result, source: result.store(source[2**50]), "out of bounds of all its buffers"),
        (
            lambda code, result, source: result.store((source + 1).load(4, alignment=16)),
            "16 bytes .* misaligned",
        ),
        (lambda code, _, source: source.store(0), "may only read"),
        (
            lambda code, *_: (code.shared(DType.int32, 8) + code.thread()).store(0),
            "thread 8: .* of shared memory",
        ),
    ],
)
def test_what_a_gpu_forbids(body, message):
    with pytest.raises(devir.Error, match=f"kernel planted, block 0.*{message}"):
        launch(body)


@pytest.mark.parametrize("rows", [2**14, 2**14 + 1, 2**15, 2**15 + 1, 2**16 + 1, 2**17])
def test_indices_around_2_to_the_31_and_32(rows):
    """The input is said to be vast, and is placed so that the end, which the kernel reads, really exists."""
    columns = 2**16
    program = devir.compile(build(lambda x: x[-1, -32:] + 1, (rows, columns), dtype="uint8"))
    (step,) = (step for step in program.plan.steps if isinstance(step, Launch))
    result, end = np.zeros(32, np.uint8), np.arange(32, dtype=np.uint8)
    buffers = [(0, 0), (result.ctypes.data, 32), (end.ctypes.data + 32 - rows * columns, rows * columns)]
    Kernels(cuda_code(program)).launch(step.kernel, Geometry(1, 256), [0] * 3, buffers)
    np.testing.assert_array_equal(result, end + 1)


def test_a_counter_times_a_stride_past_2_to_the_32():
    """Only the pages of the input that the kernel reads take room."""
    rows, columns = 5, 2**30 + 1
    program = devir.compile(build(lambda x: x[:, -1] + 1, (rows, columns), dtype="uint8"))
    (step,) = (step for step in program.plan.flat_steps() if isinstance(step, Launch))
    source = np.frombuffer(mmap.mmap(-1, rows * columns), np.uint8).reshape(rows, columns)
    source[:, -1], result = range(rows), np.zeros(rows, np.uint8)
    buffers = [(0, 0), (result.ctypes.data, rows), (source.ctypes.data, source.nbytes)]
    Kernels(cuda_code(program)).launch(step.kernel, Geometry(1, 256), [0] * 3, buffers)
    assert result.tolist() == [1, 2, 3, 4, 5]
