import weakref

import numpy as np
import pytest
import torch

import devir
from devir.runtime.dtypes import DType


class Wrapper:
    """A library that knows only DLPack, and only before version 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("index", [np.s_[...], np.s_[1:3, 2::2], np.s_[1, 1], np.s_[:0]], ids=str)
def test_pytorch_round_trip_shares_memory(dtype, index):
    source = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype.name))[index]
    tensor = devir.from_dlpack(source)
    back = torch.from_dlpack(tensor)
    assert (tensor.dtype, back.dtype, back.data_ptr()) == (dtype, source.dtype, source.data_ptr())
    assert torch.equal(back, source)


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16])
def test_numpy_with_negative_strides_comes_in(dtype):
    array = np.arange(24).astype(dtype.numpy).reshape(4, 6)[::-1, 1::2]
    tensor = devir.from_dlpack(array)
    assert (tensor.dtype, tensor.strides, tensor.storage_offset) == (dtype, (-6, 2), 18)
    assert np.shares_memory(tensor.numpy(), array)
    assert tensor.numpy().tolist() == array.tolist()


def test_numpy_shares_an_export_unless_it_asks_for_a_copy():
    view = devir.tensor(np.arange(6.0))[2:]
    shared, copied = np.from_dlpack(view), np.from_dlpack(view, copy=True)
    shared[0] = -1
    assert (view.numpy().tolist(), copied.tolist()) == ([-1, 3, 4, 5], [2, 3, 4, 5])


def test_the_producer_lives_as_long_as_any_view():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    view = devir.from_dlpack(array)[1:].numpy()
    del array
    assert alive() is not None
    del view
    assert alive() is None


def test_a_capsule_carries_the_device_and_holds_the_memory(cuda):
    tensor = devir.tensor([1, 2, 3], device="cuda:1")
    assert tensor.__dlpack_device__() == (2, 1)
    unused, imported = tensor.__dlpack__(), devir.from_dlpack(Wrapper(tensor[1:]))
    del tensor
    assert (str(imported.device), imported.numpy().tolist()) == ("cuda:1", [2, 3])
    del imported
    assert cuda[1].live == 1
    del unused
    assert cuda[1].live == 0


def test_a_consumer_may_ask_for_a_copy_on_the_host(cuda):
    tensor = devir.tensor([1, 2], device="cuda:0")
    assert np.from_dlpack(tensor, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="allow a copy"):
        np.from_dlpack(tensor, device="cpu", copy=False)


def test_read_only_memory_stays_read_only():
    tensor = devir.from_dlpack(np.frombuffer(bytes(8), np.int32))
    assert not tensor.numpy().flags.writeable
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(devir.Error, match="read-only"):
        tensor.__dlpack__()


def test_a_tensor_that_requires_grad_comes_in():
    assert devir.from_dlpack(torch.ones(2, requires_grad=True)).numpy().tolist() == [1, 1]


def test_negative_strides_are_not_exported():
    with pytest.raises(devir.Error, match="negative stride"):
        devir.tensor([1, 2])[::-1].__dlpack__()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([1, 2], "no __dlpack__"),
        (np.ones(2, complex), "not supported"),
        (np.ones(2, ">f4"), "byte order"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked array"),
        (torch.tensor([1j]).conj().imag, "negation"),
    ],
    ids=range(5),
)
def test_what_cannot_be_shared_is_refused(source, message):
    with pytest.raises(devir.Error, match=message):
        devir.from_dlpack(source)
