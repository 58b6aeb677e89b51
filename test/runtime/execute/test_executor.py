"""The executor on plans written by hand, which need no kernels."""

import dataclasses
import math
import weakref

import llvmlite.binding as llvm
import numpy as np
import pytest

import devir
from devir.runtime import plan as p
from devir.runtime.call.convention import CallingConvention, Parameter
from devir.runtime.call.pytree import LEAF, Tree
from devir.runtime.cpu.backend import _CpuSession
from devir.runtime.cuda import machines
from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError
from devir.runtime.execute import context
from devir.runtime.program import Program
from devir.runtime.saved.format import Contents

NO_CODE = p.CpuCode((), b"", llvm.get_process_triple(), ())
GPU = Device.of("cuda:1")
LAUNCH = p.Launch("kernel", CPU, (1, 1), ())


@pytest.fixture
def cuda():
    with devir.emulate_cuda(2):
        yield machines.machine().driver.memory


def program(arguments, results, bindings=(), steps=(), weights=None, code=NO_CODE, convention=None):
    plan = p.Plan("main", 16, tuple(arguments), tuple(results), tuple(bindings), tuple(steps))
    return Program(Contents(p.Executable((plan,), {"cpu": code}, weights or {}), {"main": convention}))


def round_trip():
    """Copies bytes to an arena on GPU and back."""
    x, size, zero, arena, view, y = range(1, 7)
    return program(
        [p.Argument(x, "x", DType.uint8, (None,), CPU)],
        [p.Result(y, DType.uint8, (size,), CPU)],
        [p.Dim(size, 0, 0), p.Literal(zero, 0), p.Arena(arena, size, GPU), p.View(view, arena, zero)],
        [
            p.Copy(x, view, size, CPU, GPU, ""),
            p.Record(0, p.Stream(GPU, "upload")),
            p.Wait(0, p.Stream(GPU, "download")),
            p.Allocate(y, size, CPU),
            p.Copy(view, y, size, GPU, CPU, ""),
        ],
    )


def identity(dtype):
    return program([p.Argument(1, "n", dtype, (), None)], [p.Result(1, dtype, (), None)])


def weight_reader(array, device=CPU, convention=None):
    return program(
        [],
        [p.Result(4, DType.of(array.dtype), (3,), CPU)],
        [p.Weight(1, "w", device), p.Literal(2, array.nbytes), p.Literal(3, array.size)],
        [p.Allocate(4, 2, CPU), p.Copy(1, 4, 2, device, CPU, "")],
        {"w": array},
        convention=convention,
    )


def test_a_missing_device_is_reported_by_the_call_which_may_be_tried_again(cuda):
    run = round_trip()
    with devir.emulate_cuda(1), pytest.raises(DeviceError, match="cannot use cuda:1: there is only cuda:0"):
        run(np.ones(1, np.uint8))
    assert run(np.ones(1, np.uint8)).tolist() == [1]


def test_the_arena_grows_is_reused_and_goes_with_the_program(cuda):
    run = round_trip()
    for size, held in ((10, 256), (5, 256), (1000, 1024), (10, 1024), (0, 1024)):
        x = np.arange(size).astype(np.uint8)
        np.testing.assert_array_equal(run(x), x)
        assert cuda.used(1) == held
    del run
    assert cuda.used(1) == 0


def test_a_profile_counts_copies_and_memory_by_device(cuda):
    profile = round_trip().profile(np.ones(100, np.uint8))
    assert (profile.copies, profile.bytes_copied, profile.launches) == (2, 200, 0)
    assert profile.peak_bytes == {"cpu": 100, "cuda:1": 100}


def test_a_tensor_on_the_wrong_device_is_refused(cuda):
    with pytest.raises(ArgumentError, match=r"'x': expected .* on cpu, got .* on cuda:0; move it to cpu"):
        round_trip()(devir.tensor(np.ones(1, np.uint8), "cuda:0"))


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_weights_are_copied_once_and_the_original_is_dropped(cuda, device):
    array = np.arange(6, dtype=">f4").reshape(2, 3).T
    original = weakref.ref(array)
    run = weight_reader(array, device)
    del array
    assert original() is None
    assert run().tolist() == run().tolist() == [0, 3, 1, 4, 2, 5]
    assert cuda.used(1) == p.ALIGNMENT * (device == GPU)
    assert run.profile().peak_bytes[str(device)] >= p.ALIGNMENT


def test_a_large_view_is_copied_in_parts():
    array = np.arange(3 * 701 * 499, dtype="f4").reshape(1, 3, 701, 499).transpose(0, 1, 3, 2)
    np.testing.assert_array_equal(weight_reader(array)(), array.ravel())


@pytest.mark.parametrize("kind", ["numpy", "torch", "devir"])
def test_without_tensor_arguments_the_convention_gives_the_kind(kind):
    pytest.importorskip(kind)
    result = weight_reader(np.ones(2), convention=CallingConvention((), Tree.of({"w": LEAF}), kind))()
    assert type(result["w"]).__module__.startswith(kind)


def test_a_convention_must_fit_the_plan():
    with pytest.raises(devir.Error, match="1 inputs and 1 outputs, but 'main' has 0 and 1"):
        weight_reader(np.ones(2), convention=CallingConvention((Parameter("x"),), LEAF))


def test_no_results_come_back_as_none():
    assert program([], [])() is None


def test_frames_tell_floats_apart_by_their_bits():
    run = identity(DType.float64)
    values = [0.0, -0.0, math.nan, float("nan"), 2, np.float32(0.5)]
    assert [repr(run(value)) for value in values] == ["0.0", "-0.0", "nan", "nan", "2.0", "0.5"]
    assert len(run._executor.idle[0].context.frames["main"]) == 5


def test_the_frame_cache_is_bounded():
    run, values = identity(DType.int64), list(range(context.MAX_FRAMES + 9))
    assert [run(n=value) for value in values] == values
    assert len(run._executor.idle[0].context.frames["main"]) == context.MAX_FRAMES


@pytest.mark.parametrize(
    ("dtype", "value", "came"),
    [
        (DType.int64, 2.0, "the float 2.0"),
        (DType.int64, True, "the bool True"),
        (DType.int64, 2**63, "an integer outside its range"),
        (DType.float64, 10**400, "a number outside its range"),
        (DType.float64, "1", "the str '1'"),
        (DType.bool, 1, "the int 1"),
    ],
    ids=range(6),
)
def test_bad_scalars_are_refused(dtype, value, came):
    with pytest.raises(ArgumentError, match=rf"'n': expected a Python scalar \({dtype}\), got {came}"):
        identity(dtype)(value)


@pytest.mark.parametrize(
    ("size", "message"),
    [(2**62, "overflows 64 bits"), (2**58, "out of memory"), (-1, "negative"), (7, "n is 7, not 3")],
)
@pytest.mark.parametrize("memory", ["arena", "result"])
def test_impossible_sizes_are_refused(memory, size, message):
    n, four, nbytes, seven, three, allowed, buffer = range(1, 8)
    bindings = [
        *(p.Literal(slot, value) for slot, value in ((four, 4), (seven, 7), (three, 3))),
        p.Arithmetic(nbytes, "muli", (n, four)),
        p.Arithmetic(allowed, "cmpi ne", (n, seven)),
        p.Check(allowed, ("n is ", ", not ", ""), (n, three)),
    ]
    arguments = [p.Argument(n, "n", DType.int64, (), None)]
    if memory == "arena":
        run = program(arguments, [], [*bindings, p.Arena(buffer, nbytes, CPU)])
    else:
        results = [p.Result(buffer, DType.float32, (n,), CPU)]
        run = program(arguments, results, bindings, [p.Allocate(buffer, nbytes, CPU)])
    with pytest.raises(devir.Error, match=message):
        run(size)
    result = run(3)
    assert result is None if memory == "arena" else result.shape == (3,)


def test_only_copies_split_a_run_of_launches():
    copy = p.Copy(1, 2, 3, CPU, GPU, "")
    batches = _CpuSession({"kernel": 1}, None).prepare(None, [LAUNCH, LAUNCH, copy, copy, LAUNCH])
    assert [batch.steps for batch in batches] == [[LAUNCH, LAUNCH], [copy], [copy], [LAUNCH]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"triple": "riscv32-unknown-linux-gnu"}, "code is for riscv32"),
        ({"features": ("avx9000",)}, "needs avx9000"),
        ({"kernels": (b"not an object",)}, "cannot load"),
        ({}, "cannot load"),
    ],
)
def test_code_that_cannot_run_here_is_refused(change, message):
    with pytest.raises(devir.Error, match=message):
        program([], [], steps=[LAUNCH], code=dataclasses.replace(NO_CODE, **change))()
