import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import devir
from devir.runtime.dtypes import DType

GETTERS = {
    "storage_offset": ctypes.c_int64,
    "storage_size": ctypes.c_int64,
    "device_type": ctypes.c_int32,
    "device_index": ctypes.c_int32,
    "data_ptr": ctypes.c_void_p,
    "dim": ctypes.c_int64,
    "numel": ctypes.c_int64,
    "sizes": ctypes.POINTER(ctypes.c_int64),
    "strides": ctypes.POINTER(ctypes.c_int64),
    "dtype": ctypes.c_int32,
}
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module", params=["cc -xc -std=c99", "c++ -xc++ -std=c++11"])
def probe(request, tmp_path_factory):
    command = request.param.split()
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    library = tmp_path_factory.mktemp("shim") / "probe.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC", "-I", devir.get_include()]
    subprocess.run([*command, *flags, Path(__file__).with_name("shim_probe.c"), "-o", library], check=True)
    return ctypes.CDLL(library)


def get(probe, tensor, name):
    out = GETTERS[name]()
    assert probe[f"get_{name}"](ctypes.c_void_p(tensor.handle), ctypes.byref(out)) == 0
    return out[: get(probe, tensor, "dim")] if name in ("sizes", "strides") else out.value


def test_a_view(probe):
    tensor = devir.tensor(GRID)
    view = tensor[1:3, 2:5]
    assert {name: get(probe, view, name) for name in GETTERS} == {
        "storage_offset": 8,
        "storage_size": 96,
        "device_type": 0,
        "device_index": 0,
        "data_ptr": tensor.numpy().ctypes.data + 32,
        "dim": 2,
        "numel": 6,
        "sizes": [2, 3],
        "strides": [6, 1],
        "dtype": 6,
    }


def test_a_view_on_cuda(probe, cuda):
    view = devir.tensor(GRID, device="cuda:127")[2]
    names = ("device_type", "device_index", "storage_offset", "storage_size")
    assert [get(probe, view, name) for name in names] == [1, 127, 12, 96]


@pytest.mark.parametrize(("shape", "expected"), [((), [0, 1, 8]), ((3, 0), [2, 0, 0])])
def test_rank_0_and_empty(probe, shape, expected):
    tensor = devir.tensor(np.ones(shape))
    assert [get(probe, tensor, name) for name in ("dim", "numel", "storage_size")] == expected


@pytest.mark.parametrize("dtype", DType)
def test_the_data_pointer_counts_in_elements(probe, dtype):
    view = devir.tensor(np.ones(5, dtype.numpy))[3:]
    assert get(probe, view, "dtype") == dtype.value
    assert get(probe, view, "data_ptr") == view.numpy().ctypes.data


@pytest.mark.parametrize("name", GETTERS)
def test_a_null_pointer_gives_0x12_and_writes_nothing(probe, name):
    tensor, out = devir.tensor(GRID), ctypes.c_int64(-12345)
    assert probe[f"get_{name}"](None, ctypes.byref(out)) == 0x12
    assert out.value == -12345
    assert probe[f"get_{name}"](ctypes.c_void_p(tensor.handle), None) == 0x12


def test_one_size_or_stride(probe):
    def ask(name, dim):
        out = ctypes.c_int64(-1)
        status = probe[f"get_{name}"](ctypes.c_void_p(view.handle), ctypes.c_int64(dim), ctypes.byref(out))
        return status, out.value

    view, refused = devir.tensor(GRID)[1:3, ::2], (0x12, -1)
    assert [ask("size", dim) for dim in (0, -1, 2, -3)] == [(0, 2), (0, 3), refused, refused]
    assert [ask("stride", dim) for dim in (-2, 1, 2)] == [(0, 6), (0, 2), refused]


def test_the_codes_of_dtypes_and_device_types(probe):
    assert [probe[f"dtype_{dtype}"]() for dtype in DType] == [dtype.value for dtype in DType]
    assert (probe.device_type_cpu(), probe.device_type_cuda()) == (0, 1)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs c++")
@pytest.mark.parametrize("step", [1, -1], ids=["first", "second"])
def test_it_stands_beside_pytorchs_header(step):
    headers = ["devir/shim.h", "torch/csrc/inductor/aoti_torch/c/shim.h"][::step]
    source = "".join(f"#include <{header}>\n" for header in headers)
    source += """
    bool agree(DevirTensor *ours, AtenTensorHandle theirs, int64_t *a, int64_t *b) {
      return aoti_torch_get_size(ours, 0, a) == aoti_torch_get_size(theirs, 0, b);
    }"""
    folders = ["-I", devir.get_include(), "-isystem", Path(torch.__file__).with_name("include")]
    command = ["c++", "-std=c++20", "-Wall", "-Werror", "-fsyntax-only", *folders, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_handle_is_stable_and_belongs_to_one_view():
    tensor = devir.tensor(GRID)
    handle, reshaped = tensor.handle, tensor.reshape(-1)
    assert tensor.handle == handle != reshaped.handle
