"""The CuPy layer against a strict fake, and the fake against the real packages where they are installed."""

import ctypes
import inspect
import re
import subprocess
import sys
import types

import numpy as np
import pytest

import devir
from devir.runtime import plan as p
from devir.runtime.cuda.driver import gather, libcuda
from devir.runtime.cuda.libraries import cublas
from devir.runtime.errors import DeviceError, ExecutionError

from support import fake_cupy, fake_libcuda
from support.gpu_kernels import nvidia_file
from support.mixed_devices import assert_close, data, layers, layers_reference, lookup, rebuilt


@pytest.fixture
def gpus(monkeypatch):
    return fake_cupy.install(monkeypatch, sys.modules, memory=16 << 20)


@pytest.fixture
def cupy(gpus):
    return sys.modules["cupy"]


def test_a_program_runs_profiles_and_leaves_only_what_the_next_one_uses(gpus):
    program = layers("cpu", ["cuda:0"] * 3 + ["cuda:1", "cpu", "cuda:1"], "cpu")
    for seed in range(3):
        assert_close(program(data(3, seed)), layers_reference(data(3, seed), 6))
    assert (gpus.emulator.replays, gpus.peers) == (6, {(1, 0)})
    assert not program.profile(data()).emulated
    del program
    kept = set(gpus.objects)
    assert sorted(kind for kind, _ in kept) == ["blas"] * 2 + ["event"] * 2 + ["memory"] * 2
    layers("cpu", ["cuda:0", "cuda:1"], "cpu")(data())
    assert set(gpus.objects) == kept


def test_no_other_gpu_is_started_and_the_callers_device_stays(gpus, cupy):
    program = layers("cpu", ["cuda:1"] * 3, "cuda:1")
    assert_close([program(data()) for _ in range(2)][1], layers_reference(data(), 3))
    assert (gpus.emulator.started, cupy.cuda.driver.ctxGetCurrent()) == ({1}, 0)
    cupy.cuda.runtime.setDevice(0)
    program(data())
    assert cupy.cuda.runtime.getDevice() == 0


def calls_in_two_streams(program, cupy):
    """Nothing waits for the GPU until all calls have been made."""
    calls = []
    with cupy.cuda.Device(0):
        for seed in range(4):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                calls.append((stream, program(cupy.asarray(data(3, seed)))))
        for seed, (stream, result) in enumerate(calls):
            assert isinstance(result, cupy.ndarray)
            stream.synchronize()
            assert_close(cupy.asnumpy(result), layers_reference(data(3, seed), 4))


def test_cupy_arrays_stay_in_the_callers_stream_and_calls_follow_each_other(cupy):
    program = layers("cuda:0", ["cuda:1", "cuda:0", "cuda:0", "cuda:0"], "cuda:0")
    calls_in_two_streams(program, cupy)
    for wait in (step for step in program.plan.steps if isinstance(step, p.Wait) and step.event == 0):
        with pytest.raises(ExecutionError, match="a wait is missing"):
            calls_in_two_streams(
                rebuilt(program, steps=tuple(s for s in program.plan.steps if s is not wait)), cupy
            )


def test_a_call_does_not_wait_for_a_cupy_result(cupy):
    with cupy.cuda.Device(0):
        result = layers("cuda:0", ["cuda:0"], "cuda:0")
        array = result(cupy.asarray(data()))
    assert np.isnan(ctypes.c_float.from_address(array.data.ptr).value)
    assert_close(cupy.asnumpy(array), layers_reference(data(), 1))


def test_cupy_views_are_made_dense(cupy):
    program = layers("cuda:1", ["cuda:1"], "cpu")
    with cupy.cuda.Device(1):
        whole = cupy.asarray(data(8))
    assert_close(program(whole.view_of((8, 8), (1, 8), 0)), layers_reference(data(8).T, 1))
    assert_close(
        program(whole.view_of((1, 8), (8, 1), 1)), layers_reference(data(8).reshape(1, -1)[:, 1:9], 1)
    )
    with pytest.raises(devir.Error, match="on cuda:1; move it to cpu"):
        layers("cpu", ["cuda:1"], "cpu")(whole)
    with devir.emulate_cuda(2), pytest.raises(DeviceError, match="an argument is on the real one"):
        program(whole)


def test_dlpack_follows_the_producers_stream_and_a_shared_result_is_not_recycled(cupy):
    program = layers("cuda:1", ["cuda:1"], "cuda:1")
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(data())
        tensor = devir.from_dlpack(array)
    assert (tensor.address, str(tensor.device)) == (array.data.ptr, "cuda:1")
    shared = cupy.from_dlpack(program(tensor))
    assert_close(cupy.asnumpy(shared), layers_reference(data(), 1))
    address, shared = shared.data.ptr, None
    assert cupy.cuda.runtime._emulator.memory.find(address) is None


def test_pytorch_tensors_stay_in_its_stream_and_its_pool(cupy, monkeypatch):
    class Tensor:
        dtype, device, is_cpu, is_nested = np.dtype("float32"), "cuda:1", False, False

        def __init__(self, array):
            self.array, self.shape, self.data_ptr = array, array.shape, lambda: array.data.ptr
            self.is_contiguous, self.is_neg = lambda: True, lambda: False

    def empty(shape, *, dtype, device):
        assert (dtype, device) == ("torch.float32", "cuda:1")
        return Tensor(cupy.empty(shape, np.float32))

    def current_stream(device):
        return types.SimpleNamespace(cuda_stream=cupy.cuda.get_current_stream(device).ptr)

    program = layers("cuda:1", ["cuda:1"], "cuda:1")
    cuda = types.SimpleNamespace(is_available=lambda: True, current_stream=current_stream)
    torch = types.SimpleNamespace(Tensor=Tensor, empty=empty, float32="torch.float32", cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        assert_close(cupy.asnumpy(program(Tensor(cupy.asarray(data()))).array), layers_reference(data(), 1))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_the_gather_kernel(gpus, dtype):
    whole = np.arange(5 * 9 * 14).astype(dtype).reshape(5, 9, 14)
    tensor = devir.tensor(whole, "cuda:1")
    for index in (np.s_[::-1, 1:, ::2], np.s_[2, :, 3], np.s_[1, 1, 1]):
        np.testing.assert_array_equal(devir.tensor(tensor[index], "cuda:1"), whole[index])


def test_the_gather_kernel_moves_unaligned_elements_in_parts():
    source, target = np.arange(20, dtype=np.uint8), np.zeros(8, np.uint8)
    rank, word, values, geometry = gather.arguments(
        target.ctypes.data, source.ctypes.data + 2, gather.StridedView((2,), (2,), 4)
    )
    names = ["target", "source", "count", "size0", "step0", "size1", "step1"]
    fake_cupy.interpret(gather.ptx(rank, word), dict(zip(names, values, strict=True)), *geometry[:2])
    assert target.tolist() == [2, 3, 4, 5, 10, 11, 12, 13]


@pytest.mark.parametrize(("rank", "word"), [(0, 1), (1, 2), (2, 4), (5, 8)])
def test_ptxas_accepts_the_gather_kernel(tmp_path, rank, word):
    (tmp_path / "k.ptx").write_text(gather.ptx(rank, word))
    subprocess.run([nvidia_file("*/bin/ptxas"), "-arch=sm_80", "k.ptx"], cwd=tmp_path, check=True)


def test_a_fault_comes_back(gpus):
    with pytest.raises(ExecutionError, match="gather"):
        lookup()(np.array([7]))
    assert lookup()(np.array([1])).tolist() == [10]


def test_each_missing_thing_gives_one_error_and_may_be_put_right(gpus, cupy, monkeypatch):
    program = layers("cpu", ["cuda:1"], "cpu")

    def failing(status):
        def count():
            raise fake_cupy.CUDARuntimeError(status)

        return count

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(
            DeviceError, match=r"cannot use cuda:1: CuPy is not installed; .*DEVIR_EMULATE_CUDA"
        ):
            program(data())
    for status, message in ((35, "no usable NVIDIA driver"), (100, "finds no GPU")):
        with monkeypatch.context() as patch:
            patch.setattr(cupy.cuda.runtime, "getDeviceCount", failing(status))
            with pytest.raises(DeviceError, match=message):
                program(data())
    with pytest.raises(DeviceError, match="cannot use cuda:2: there are only cuda:0 to cuda:1"):
        devir.tensor([1], "cuda:2")
    with pytest.raises(DeviceError, match="on cuda:1: out of memory"):
        program(np.zeros((1 << 18, 8), np.float32))
    assert_close(program(data()), layers_reference(data(), 1))


@pytest.mark.parametrize("fake", [fake_cupy.Runtime, fake_cupy.Driver])
def test_the_fake_has_the_signatures_and_constants_of_cupy(fake):
    real = getattr(pytest.importorskip("cupy").cuda, fake.__name__.lower())
    for name, member in vars(fake).items():
        if isinstance(member, int) and not name.startswith("_"):
            assert getattr(real, name) == member, name
        elif inspect.isfunction(member) and not name.startswith("_"):
            # Cython puts the signature at the start of the doc.
            declared = re.match(rf"{name}\((.*?)\)", getattr(real, name).__doc__)[1]
            names = [
                each.partition("=")[0].partition(":")[0].split()[-1] for each in declared.split(",") if each
            ]
            assert names == list(inspect.signature(member).parameters)[1:], name


def test_the_fake_has_the_graphs_and_the_pool_of_cupy():
    cupy = pytest.importorskip("cupy")
    assert "begin_capture(self, mode=None)" in cupy.cuda.Stream.begin_capture.__doc__
    assert "end_capture(self)" in cupy.cuda.Stream.end_capture.__doc__
    assert "launch(self, stream=None)" in cupy.cuda.Graph.launch.__doc__
    assert callable(cupy.get_default_memory_pool().free_all_blocks)


def test_the_cublas_binding_agrees_with_its_header():
    header = nvidia_file("*/include/cublas_api.h").read_text()
    kinds = {"long long": ctypes.c_longlong, "size_t": ctypes.c_size_t}
    kinds |= dict.fromkeys(["*", "Handle", "Stream"], ctypes.c_void_p)
    for name, declared in cublas.SIGNATURES.items():
        parameters = re.search(rf"\b{name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        expected = [next((kinds[key] for key in kinds if key in each), ctypes.c_int) for each in parameters]
        assert list(declared) == expected, name


def test_the_driver_binding_agrees_with_its_header():
    header = re.sub(r"/\*.*?\*/", "", nvidia_file("*/include/cuda.h").read_text(), flags=re.DOTALL)
    numbers = {"unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t}

    def ctype(declaration):
        written = declaration.strip().rpartition(" ")[0]
        is_pointer = "*" in declaration or re.search(rf"struct \w+ \*{written};", header)
        return ctypes.c_void_p if is_pointer else numbers[written]

    for name, declared in libcuda.SIGNATURES.items():
        # A version's suffix is added by a macro, and an older version is declared after the newest.
        macro = re.search(rf"#define (\w+) +{name}\s", header)
        assert not re.search(rf"#define {name} .*_v\d", header), name
        parameters = re.search(rf"CUDAAPI {macro[1] if macro else name}\((.*?)\);", header, re.DOTALL)[1]
        assert list(declared) == list(map(ctype, parameters.split(","))), name
    fields = re.search(r"struct CUDA_KERNEL_NODE_PARAMS_v2_st {(.*?);\s*}", header, re.DOTALL)[1].split(";")
    expected = [(re.search(r"\w+$", field)[0], ctype(field)) for field in fields]
    assert list(libcuda.KernelNodeParams._fields_) == expected
    assert "typedef CUDA_KERNEL_NODE_PARAMS_v2 CUDA_KERNEL_NODE_PARAMS;" in header
    for constant, value in (
        ("CU_EVENT_RECORD_EXTERNAL", libcuda.EVENT_EXTERNAL),
        ("CU_EVENT_WAIT_EXTERNAL", libcuda.EVENT_EXTERNAL),
        ("CU_STREAM_CAPTURE_MODE_RELAXED", libcuda.RELAXED_CAPTURE),
        ("CU_STREAM_CAPTURE_STATUS_NONE", 0),
        ("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", fake_libcuda.CAPTURE_INVALIDATED),
    ):
        assert int(re.search(rf"{constant} *= (\w+)", header)[1], 0) == value, constant
