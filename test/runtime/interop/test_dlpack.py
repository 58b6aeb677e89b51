import ctypes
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


def field(capsule, kind, offset):
    """Of a DLManagedTensorVersioned."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return kind.from_address(
        get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned") + offset
    )


def test_a_copy_is_flagged_as_one(cuda):
    for device, options, flags in [
        ("cpu", {}, 0),
        ("cpu", {"copy": True}, 2),
        ("cuda:0", {"dl_device": (1, 0)}, 2),
    ]:
        capsule = devir.tensor([1, 2], device).__dlpack__(max_version=(1, 0), **options)
        assert field(capsule, ctypes.c_uint64, 24).value == flags


def test_an_unsupported_device_is_a_buffer_error():
    with pytest.raises(BufferError, match="device type 8"):
        devir.tensor([1]).__dlpack__(dl_device=(8, 0))


def test_a_capsule_without_a_version_is_writable():
    source = torch.zeros(2)
    devir.from_dlpack(Wrapper(source)).numpy()[0] = 1
    assert source.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("code", "device", "wanted"), [(1, "cpu", None), (3, "cpu", None), (2, "cuda:0", 1), (13, "cuda:0", 1)]
)
def test_pinned_and_managed_memory_come_in_and_gpus_are_told_the_stream(code, device, wanted):
    class Producer:
        def __dlpack_device__(self):
            return code, 0

        def __dlpack__(self, *, stream=None, max_version=None):
            assert stream == wanted
            capsule = np.ones(2).__dlpack__(max_version=max_version)
            field(capsule, ctypes.c_int32, 40).value = code
            return capsule

    assert str(devir.from_dlpack(Producer()).device) == device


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
