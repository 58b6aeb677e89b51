"""Calling compiled programs."""

import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import devir
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError
from devir.runtime.interop.numpy_adapter import RECYCLED_BYTES

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def add_source(tensor_type):
    return f"""
    !t = {tensor_type}
    func.func @main(%x: !t, %y: !t) -> !t {{
      %0 = "devir.add"(%x, %y) : (!t, !t) -> !t
      return %0 : !t
    }}"""


@pytest.fixture(scope="module")
def add():
    return devir.compile(add_source("tensor<?x6xf32>"), threads=2)


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def negated_lazily(array):
    return torch.from_numpy(-array)._neg_view()


LAYOUTS = {
    "numpy": lambda a: a,
    "numpy fortran": np.asfortranarray,
    "numpy reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "numpy read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "numpy misaligned": misaligned,
    "numpy swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "numpy subclass": lambda a: a.view(np.recarray),
    "torch": torch.from_numpy,
    "torch offset": lambda a: torch.from_numpy(np.vstack([a, a]))[len(a) :],
    "torch transposed": lambda a: torch.from_numpy(np.asfortranarray(a)),
    "torch misaligned": lambda a: torch.from_numpy(misaligned(a)),
    "torch parameter": lambda a: torch.nn.Parameter(torch.from_numpy(a)),
    "torch negated": negated_lazily,
    "devir": devir.tensor,
    "devir offset": lambda a: devir.tensor(np.vstack([a, a]))[len(a) :],
    "devir reversed": lambda a: devir.tensor(a[::-1])[::-1],
    "devir misaligned": lambda a: devir.from_dlpack(misaligned(a)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_goes_in_and_the_same_kind_comes_out(add, layout):
    result = add(LAYOUTS[layout](GRID), LAYOUTS[layout](GRID * 100))
    assert type(result).__module__.startswith(layout.split()[0])
    np.testing.assert_array_equal(np.from_dlpack(result), GRID * 101, strict=True)


def test_numpy_gives_way_to_another_kind(add):
    assert isinstance(add(GRID, torch.from_numpy(GRID)), torch.Tensor)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, devir.tensor])
def test_one_program_serves_every_size(add, convert):
    for rows in (3, 0, 50_000, 1, 3):
        x = np.arange(rows * 6, dtype=np.float32).reshape(rows, 6)
        np.testing.assert_array_equal(np.from_dlpack(add(convert(x), convert(x))), x + x, strict=True)


def test_bfloat16_and_rank_0():
    program = devir.compile(add_source("tensor<bf16>"))
    scalar, tensor = DType.bfloat16.numpy.type(1.5), torch.tensor(1.5, dtype=torch.bfloat16)
    np.testing.assert_array_equal(program(scalar, scalar), np.asarray(scalar + scalar), strict=True)
    torch.testing.assert_close(program(tensor, tensor), tensor + tensor)


def test_arguments_go_by_name_too(add):
    x, y = (argument.name for argument in add.plan.arguments)
    np.testing.assert_array_equal(add(**{y: GRID, x: GRID}), GRID * 2)


def test_scalars_keep_their_sign_and_several_results_are_distinct():
    program = devir.compile("""
    !t = tensor<1xf32>
    func.func @main(%x: !t, %s: f64) -> (!t, !t, !t) {
      %0 = "devir.mul_tensor"(%x, %s) : (!t, f64) -> !t
      return %0, %0, %x : !t, !t, !t
    }""")
    x = np.ones(1, np.float32)
    for scalar in (0.0, -0.0, float("nan"), 2.5, 0.0):
        first, second, third = program(x, scalar)
        assert [repr(each.item()) for each in (first, second, third)] == [repr(scalar), repr(scalar), "1.0"]
        assert not np.shares_memory(first, second) and not np.shares_memory(third, x)


@pytest.mark.parametrize(
    ("value", "came"),
    [
        (GRID.astype(np.float64), r"a tensor of float64 with shape \(4, 6\) on cpu; convert it to float32"),
        (torch.ones(4, 6, dtype=torch.complex64).conj(), "a tensor of complex64"),
        (GRID.T, r"a tensor of float32 with shape \(6, 4\)"),
        (GRID[0], r".* shape \(6,\) on cpu; pass a tensor of rank 2"),
        (GRID.tolist(), "a value of type list"),
        (None, "a value of type NoneType"),
        (np.ma.array(GRID), "a masked array"),
        (torch.ones(4, 6, device="meta"), "a PyTorch tensor that has no strided memory"),
        (torch.ones(4, 6).to_sparse(), "a PyTorch tensor that has no strided memory"),
    ],
    ids=range(9),
)
def test_a_bad_argument_is_named_with_what_was_expected_and_what_came(add, value, came):
    name = add.plan.arguments[1].name
    expected = rf"'{name}': expected a tensor of float32 with shape \(\?, 6\) on cpu, got {came}"
    with pytest.raises(ArgumentError, match=expected):
        add(GRID, value)
    np.testing.assert_array_equal(add(GRID, GRID), GRID * 2)


@pytest.mark.parametrize(
    ("count", "message"), [(1, "is missing: expected 2, got 1"), (3, "at most 2 .* got 3")]
)
def test_a_wrong_count_is_refused(add, count, message):
    with pytest.raises(ArgumentError, match=message):
        add(*[GRID] * count)


def test_sizes_that_disagree_are_refused(add):
    with pytest.raises(ArgumentError, match=r"\b3\b"):
        add(GRID, GRID[:3])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, devir.tensor])
@pytest.mark.parametrize("rows", [4, RECYCLED_BYTES])
def test_later_calls_leave_a_view_of_a_result_alone(add, convert, rows):
    inputs = (convert(np.full((rows, 6), n, np.float32)) for n in range(6))
    views = [add(x, x)[1:, 2] for x in inputs]
    assert [np.unique(np.from_dlpack(view)).tolist() for view in views] == [[2 * n] for n in range(6)]


def test_a_dropped_result_is_recycled(add):
    x = np.ones((RECYCLED_BYTES, 6), np.float32)
    address = add(x, x).ctypes.data
    bystander = devir.tensor(x)
    assert add(x, x).ctypes.data == address != bystander.address


def test_a_dropped_program_unloads_its_code_and_its_results_survive():
    program = devir.compile(add_source("tensor<?xf32>"))
    x = np.ones(RECYCLED_BYTES, np.float32)
    result, library = program(x, x), weakref.ref(program._executor._installation.kernels[0])
    del program
    gc.collect()
    assert library() is None
    np.testing.assert_array_equal(result, x + x)


def test_many_threads_call_at_once(add):
    def work(seed):
        inputs = (np.full((rows, 6), seed, np.float32) for rows in [1, 9_000 + seed, 70] * 20)
        return all(np.array_equal(add(x, x), x + x) for x in inputs)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_threads_and_memory(add):
    x = np.ones((200_000, 6), np.float32)
    held = add(x, x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            held[:] = 0
            status = int(not np.array_equal(add(x, x + 1), x + 2))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(held, add(x, x))


def test_a_cuda_program_compiles_and_says_why_it_cannot_run():
    program = devir.compile("""
    !host = tensor<4xf32, #devir.device<"cpu">>
    !gpu = tensor<4xf32, #devir.device<"cuda:1">>
    func.func @main(%x: !host) -> !gpu {
      %0 = "devir.copy"(%x) : (!host) -> !gpu
      return %0 : !gpu
    }""")
    with pytest.raises(DeviceError, match="cannot use cuda:1"):
        program(np.ones(4, np.float32))


def test_a_profile_reports_kernels_and_memory(add):
    profile = add.profile(GRID, GRID)
    assert (profile.launches, profile.copies, profile.bytes_copied) == (1, 0, 0)
    assert profile.peak_bytes["cpu"] >= GRID.nbytes
    (entry,) = profile.kernels
    assert ":4" in entry.location
    assert entry.kernel in str(profile) and entry.location in str(profile)
