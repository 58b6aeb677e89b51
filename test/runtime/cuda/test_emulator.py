"""What the emulated driver refuses, and how late it runs."""

import ctypes
import dataclasses
from array import array

import numpy as np
import pytest

from devir.runtime.cuda.driver.interface import Direction, Extents, Geometry
from devir.runtime.cuda.emulator.driver import EmulatedDriver, _Kernel
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.dtypes import DType
from devir.runtime.errors import ExecutionError
from devir.runtime.plan.routine import Span


@pytest.fixture
def gpu():
    driver = EmulatedDriver(2, 4096)
    driver.select(0)
    return driver


def floats(handle, count=4):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(handle.value))


def test_memory_is_poisoned_and_limited_for_each_device(gpu):
    held = gpu.allocate(4096, False)
    assert np.isnan(floats(held)).all()
    with pytest.raises(MemoryError):
        gpu.allocate(1, False)
    with gpu.on(1):
        gpu.allocate(4096, False)
    del held
    gpu.allocate(4096, False)


def test_work_runs_only_when_something_waits_for_it(gpu):
    first, second, side, event = (
        gpu.allocate(16, False),
        gpu.allocate(16, False),
        gpu.new_stream(),
        gpu.new_event(),
    )
    gpu.clear(first.value, 16, side.value)
    gpu.record(event, side.value)
    gpu.clear(second.value, 16, side.value)
    gpu.finish_stream(0)
    assert np.isnan(floats(first)).all()
    gpu.wait(event, 0)
    gpu.finish_stream(0)
    assert not floats(first).any() and np.isnan(floats(second)).all()


def test_pinned_memory_is_read_late_and_pageable_memory_at_once(gpu):
    target, pinned, pageable = gpu.allocate(16, False), gpu.allocate(8, True), np.ones(2, np.float32)
    floats(pinned, 2)[:] = 1
    gpu.copy(target.value, pinned.value, 8, Direction.UPLOAD, 0)
    gpu.copy(target.value + 8, pageable.ctypes.data, 8, Direction.UPLOAD, 0)
    floats(pinned, 2)[:] = pageable[:] = 2
    gpu.finish_stream(0)
    assert floats(target).tolist() == [2, 2, 1, 1]


def test_a_write_after_an_unordered_read_is_a_race(gpu):
    memory, side = gpu.allocate(48, False), gpu.new_stream()
    gpu.copy(memory.value + 16, memory.value, 16, Direction.WITHIN, 0)
    gpu.copy(memory.value + 32, memory.value, 16, Direction.WITHIN, side.value)
    with pytest.raises(
        ExecutionError, match=r"a fill writes .* a copy of 16 bytes reads .* a wait is missing"
    ):
        gpu.clear(memory.value, 4, side.value)


def test_bad_addresses_and_objects_of_another_device(gpu):
    memory, freed, stream, event = (
        gpu.allocate(16, False),
        gpu.allocate(16, False).value,
        gpu.new_stream(),
        gpu.new_event(),
    )
    with pytest.raises(ExecutionError, match="out of bounds: it takes 13 bytes where 12"):
        gpu.clear(memory.value + 4, 13, 0)
    with pytest.raises(ExecutionError, match="freed"):
        gpu.clear(freed, 1, 0)
    with pytest.raises(ExecutionError, match="needs host memory"):
        gpu.copy(memory.value, memory.value + 8, 4, Direction.UPLOAD, 0)
    gpu.select(1)
    for misuse in (lambda: gpu.finish_stream(stream.value), lambda: gpu.record(event, 0)):
        with pytest.raises(ExecutionError, match="belongs to cuda:0, but was used on cuda:1"):
            misuse()


@pytest.mark.parametrize(
    ("blocks", "threads", "offset", "count", "message"),
    [
        (2**31, 1, 0, 2, "2147483648 blocks"),
        (0, 1, 0, 2, "0 blocks"),
        (1, 0, 0, 2, "0 threads"),
        (1, 2048, 0, 2, "2048 threads"),
        (1, 1, 0, 513, "4104 bytes of parameters"),
        (1, 1, 8, 2, "not aligned"),
    ],
)
def test_limits_on_launches(gpu, blocks, threads, offset, count, message):
    memory, fault_word = gpu.allocate(64, False), gpu.allocate(8, True)
    address, fault = ctypes.c_int64(memory.value + offset), ctypes.c_int64(fault_word.value)
    with pytest.raises(ExecutionError, match=message):
        gpu.launch(
            _Kernel(0, "k", None),
            Geometry(blocks, threads),
            array("q", [ctypes.addressof(fault), *[ctypes.addressof(address)] * (count - 1)]),
            Extents([16]),
            0,
        )


def test_the_rules_of_capture(gpu):
    memory, host = gpu.allocate(16, False), np.zeros(4, np.float32)
    side, outside = gpu.new_stream(), gpu.new_event()
    gpu.record(outside, 0)
    for misuse in (
        gpu.finish_stream,
        lambda stream: gpu.allocate(1, False),
        lambda stream: gpu.open_library(Gemm.library),
        lambda stream: gpu.capture(id, stream),
        lambda stream: gpu.clear(memory.value, 4, 0),
        lambda stream: gpu.wait(outside, stream),
        lambda stream: gpu.copy(memory.value, host.ctypes.data, 4, Direction.UPLOAD, stream),
        lambda stream: gpu.copy_from_peer(memory.value, memory.value + 8, 0, 4, stream),
    ):
        with pytest.raises(ExecutionError, match="captur"):
            gpu.capture(misuse, side.value)
    assert gpu.capture(id, side.value) is None
    graph = gpu.instantiate([gpu.capture(lambda stream: gpu.clear(memory.value, 16, stream), side.value)])
    gpu.finish_stream(0)
    assert np.isnan(floats(memory)).all()
    gpu.replay(graph, 0)
    gpu.finish_stream(0)
    assert not floats(memory).any()
    memory = None
    with pytest.raises(ExecutionError, match="freed after its graph was captured"):
        gpu.replay(graph, 0)


def test_the_rules_of_a_capture_with_branches(gpu):
    memory, event = gpu.allocate(16, False), gpu.new_event()
    origin, branch = (gpu.new_stream() for _ in range(2))
    with pytest.raises(ExecutionError, match="needs a stream that is being captured"):
        gpu.record(event, origin.value, True)
    capture = gpu.begin_capture(origin.value)
    gpu.record(event, origin.value)
    gpu.wait(event, branch.value)
    gpu.clear(memory.value, 16, branch.value)
    with pytest.raises(ExecutionError, match="race in two branches"):
        gpu.clear(memory.value, 4, origin.value)
    with pytest.raises(ExecutionError, match="before its first stream had waited"):
        capture.end()
    for misuse in (gpu.finish_event, lambda event: gpu.wait(event, 0)):
        with pytest.raises(ExecutionError, match="captur"):
            misuse(event)


def product(buffers, b_bytes=256, **changes):
    """Two products of 2 x 3 by 3 x 4, in which `a` is stored transposed and with a padded column."""
    a, b, c = (
        Span(buffer.value, nbytes) for buffer, nbytes in zip(buffers, (256, b_bytes, 256), strict=True)
    )
    layouts = *(1, 4, 8), *(0, 3, 0), *(0, 2, 8)
    return dataclasses.replace(
        Gemm(c, a, b, 2, 4, 3, 2, *layouts, DType.float32, DType.float32, True, False), **changes
    )


def test_a_product_is_column_major(gpu):
    a, b, c = buffers = [gpu.allocate(256, False) for _ in range(3)]
    floats(a, 17)[:], floats(b, 12)[:] = np.arange(17), np.arange(12) - 5
    gpu.call(product(buffers), gpu.open_library(Gemm.library), 0)
    gpu.finish_stream(0)
    expected = np.arange(1, 17).reshape(2, 2, 4)[..., :3] @ (np.arange(12) - 5).reshape(4, 3).T
    np.testing.assert_array_equal(floats(c, 16).reshape(2, 4, 2).mT, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lda": 2}, "gives a the leading dimension 2, but its columns have 3 rows"),
        ({"ldc": 1}, "gives c the leading dimension 1"),
        ({"stride_c": 7}, "overlap"),
        ({"offset_b": 53}, "b out of bounds"),
        ({"b_bytes": 512}, "out of bounds"),
    ],
)
def test_the_rules_of_cublas(gpu, changes, message):
    buffers = [gpu.allocate(256, False) for _ in range(3)]
    with pytest.raises(ExecutionError, match=message):
        gpu.call(product(buffers, **changes), gpu.open_library(Gemm.library), 0)


def test_a_gemm_has_the_dtypes_that_cublas_takes(gpu):
    with pytest.raises(ValueError, match="cannot multiply float32 into float16"):
        product([gpu.allocate(256, False)] * 3, result_dtype=DType.float16)
