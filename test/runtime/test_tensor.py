import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import devir
from devir.runtime.device import CPU
from devir.runtime.dtypes import DType
from devir.runtime.errors import DeviceError
from devir.runtime.memory.allocator import HUGE_PAGE
from devir.runtime.memory.storage import Recycler, Storage
from devir.runtime.plan import ALIGNMENT

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_importing_devir_imports_neither_mlir_nor_pytorch():
    code = "import sys, devir.runtime.program; print({'torch', 'torch_mlir'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_tensor_is_a_dense_copy_on_cpu_index_0():
    tensor = devir.tensor(GRID.T)
    assert (tensor.device.type, tensor.device.index) == (0, 0)
    assert (tensor.shape, tensor.strides, tensor.storage_offset, tensor.storage_size) == (
        (6, 4),
        (4, 1),
        0,
        96,
    )
    np.testing.assert_array_equal(tensor, GRID.T, strict=True)
    assert not np.shares_memory(tensor.numpy(), GRID)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_comes_in_from_pytorch(dtype, shape):
    source = (torch.rand(shape) * 9).to(getattr(torch, dtype.name))
    tensor = devir.tensor(source)
    assert (tensor.dtype, tensor.shape) == (dtype, shape)
    assert tensor.numpy().astype(float).tolist() == source.double().tolist()


@pytest.mark.parametrize(
    "source",
    [
        [1.0, -2.0],
        np.array([1, -2], ">f8"),
        torch.tensor([1.0, -2.0], requires_grad=True),
        torch.tensor([-1j, 2j]).conj().imag,
    ],
)
def test_unusual_sources(source):
    assert devir.tensor(source).numpy().tolist() == [1, -2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.ones(2, complex), "complex128 is not supported"),
        (None, "object is not supported"),
        ([[1], [2, 3]], "not an array of numbers"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked array"),
        (torch.ones(2, device="meta"), "no strided memory"),
        (torch.ones(2).to_sparse(), "no strided memory"),
    ],
    ids=range(6),
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises(devir.Error, match=message):
        devir.tensor(source)


def test_a_slice_is_a_view_of_the_whole_storage():
    tensor = devir.tensor(GRID)
    view = tensor[1:3, 2:5]
    assert (view.shape, view.strides, view.storage_offset, view.storage_size) == ((2, 3), (6, 1), 8, 96)
    view.numpy()[0, 0] = -1
    assert tensor.numpy()[1, 2] == -1


@settings(derandomize=True, deadline=None, database=None)
@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0))
def test_slicing_twice_agrees_with_numpy(data, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    tensor = devir.tensor(array)
    for _ in range(2):
        index = data.draw(basic_indices(array.shape, allow_newaxis=True))
        array, tensor = np.asarray(array[index]), tensor[index]
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        np.testing.assert_array_equal(tensor.reshape(-1).numpy(), array.ravel(), strict=True)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (4, "index 4 is out of range for dimension 0"),
        ((0, -7), "index -7 is out of range for dimension 1"),
        ((0, 0, 0), "rank 2"),
        ((..., ...), "at most one '...'"),
        (slice(0, 1, 0), "step that is not 0"),
        (slice(0.5), "integer bounds"),
        ([0, 1], "with a list"),
        (True, "with a bool"),
    ],
)
def test_bad_indices_are_refused(index, message):
    with pytest.raises(devir.Error, match=message):
        devir.tensor(GRID)[index]


def test_reshape_shares_dense_memory():
    tensor = devir.tensor(GRID)
    reshaped = tensor[1:].reshape(2, -1)
    assert (reshaped.shape, reshaped.storage_offset) == ((2, 9), 6)
    assert np.shares_memory(reshaped.numpy(), tensor.numpy())


def test_resize_cuts_or_pads():
    view = devir.tensor(GRID)[:2, :2]
    assert view.resize(3).numpy().tolist() == [0, 1, 6]
    assert view.resize((2, 3)).numpy().tolist() == [[0, 1, 6], [7, 0, 0]]


@pytest.mark.parametrize(
    ("method", "shape", "message"),
    [
        ("reshape", (5, 5), "product is 24"),
        ("reshape", (-1, -1), "product is 24"),
        ("reshape", (-4, -6), "product is 24"),
        ("reshape", (4.0, 6), "use integers"),
        ("resize", (-1,), "not negative"),
        ("resize", (1,) * 65, "at most 64"),
        ("resize", (2**40, 2**40), "too large"),
        ("resize", (2**58,), "out of memory"),
    ],
)
def test_bad_shapes_are_refused(method, shape, message):
    with pytest.raises(devir.Error, match=message):
        getattr(devir.tensor(GRID), method)(shape)


def test_a_tensor_allocates_through_its_own_device(cuda):
    tensor = devir.tensor(GRID, device="cuda:1")
    assert (tensor.device.type, tensor.device.index) == (1, 1)
    assert {index: allocator.sizes for index, allocator in cuda.items()} == {1: [96]}
    view = tensor[1:]
    del tensor
    assert cuda[1].live == 1
    del view
    assert cuda[1].live == 0


def test_views_and_resizes_keep_the_device(cuda):
    tensor = devir.tensor(GRID, device="cuda:1")
    derived = [tensor[1:, ::-2], tensor.reshape(6, 4), tensor[:, :2].reshape(-1), tensor.resize(30)]
    assert {str(each.device) for each in derived} == {"cuda:1"}
    assert (list(cuda), cuda[1].sizes) == ([1], [96, 32, 120])
    np.testing.assert_array_equal(derived[0].numpy(), GRID[1:, ::-2])


def test_to_copies_only_between_devices(cuda):
    tensor = devir.tensor(GRID)
    assert tensor.to("cpu") is tensor
    with devir.default_device("cuda:2"):
        moved = tensor[:, 1::2].to("cuda")
    assert moved.device.index == 2
    np.testing.assert_array_equal(moved[1:].to("cuda:0").to("cpu"), GRID[1:, 1::2])
    assert (cuda[2].sizes, cuda[0].sizes) == ([48], [36])


def test_a_missing_device_is_an_error():
    with devir.emulate_cuda(1), pytest.raises(DeviceError, match="cannot use cuda:1"):
        devir.tensor(GRID, device="cuda:1")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
def test_a_duplicate_has_its_own_memory(duplicate):
    view = devir.tensor(GRID)[1:, ::2]
    twin = duplicate(view)
    view.numpy()[:] = 0
    np.testing.assert_array_equal(twin, GRID[1:, ::2])


@pytest.mark.parametrize(
    ("nbytes", "alignment"), [(0, ALIGNMENT), (100, ALIGNMENT), (HUGE_PAGE + 1, HUGE_PAGE)]
)
def test_host_memory_is_aligned(nbytes, alignment):
    storage = Storage.allocate(nbytes, CPU)
    storage.bytes()[:] = 1
    assert storage.address % alignment == 0
    assert storage.bytes().sum() == nbytes


def test_a_recycler_keeps_a_bounded_number_of_blocks_while_it_lives(cuda):
    device = devir.tensor(0, "cuda:0").device
    recycler = Recycler(capacity=2)
    loans = [recycler.lend(1000, device) for _ in range(5)]
    loans.clear()
    assert cuda[0].live == 2
    loans += [recycler.lend(900, device), recycler.lend(10, device)]
    assert cuda[0].sizes[6:] == [10]
    del recycler
    assert cuda[0].live == 2
    loans.clear()
    assert cuda[0].live == 0
