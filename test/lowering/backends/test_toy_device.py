"""A device type from outside takes one record in the compiler and one in the runtime."""

import ctypes
import functools

import numpy as np
import pytest

import devir
from devir.dialect.mlir import func, ir
from devir.dialect.ops.pointwise.arithmetic import Neg
from devir.lowering.backends import interface
from devir.lowering.backends.kernel import Kernel
from devir.runtime import device
from devir.runtime.execute.backend import Backend, Batch, Session
from devir.runtime.memory.allocator import CpuAllocator
from devir.runtime.plan import Code
from devir.runtime.plan.records import record


@record("toy_code")
class ToyCode(Code):
    """Its machine code is the name of a NumPy function for each kernel."""

    functions: dict[str, str]


class NegateKernel(Kernel, name="negate"):
    @staticmethod
    def suits(fusion):
        return [type(node.op) for node in fusion.nodes] == [Neg]

    def define(self, host):
        with ir.InsertionPoint(host.kernels("toy").regions[0].blocks[0]):
            function = func.FuncOp("negate", ([], []))
        with ir.InsertionPoint(function.add_entry_block()):
            func.ReturnOp([])

    def launch(self, host, fusion, outputs):
        return host.launch("negate", [fusion.root.type.numel], fusion, outputs, [])


class ToySession(Session):
    def __init__(self, kernels):
        self.kernels = kernels

    def prepare(self, plan, steps):
        return [Batch([step], functools.partial(functools.partial, self.launch, step)) for step in steps]

    def launch(self, step, words):
        (count,), (result,), (x,) = step.geometry, step.writes, step.reads
        floats = ctypes.c_float * words[count]
        source, target = (np.asarray(floats.from_address(words[slot])) for slot in (x, result))
        self.kernels[step.kernel](source, out=target)


class ToyRuntime(Backend):
    memory = CpuAllocator()

    def allocator(self, device):
        return self.memory

    def load(self, code, launches):
        return {name: getattr(np, function) for name, function in code.functions.items()}

    def session(self, executable, kernels, threads):
        return ToySession(kernels)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(device, "_backends", dict(device._backends))
    monkeypatch.setattr(interface, "_BACKENDS", dict(interface._BACKENDS))
    device.register_device_type("toy", 20, ToyRuntime())
    compiler = interface.Backend([NegateKernel], compile=lambda module: ToyCode({"negate": "negative"}))
    interface.register_backend("toy", compiler)


def through(*devices):
    b = devir.Builder()
    x = b.input("x", ("n",), device="cpu")
    for place in devices:
        with b.on(place):
            x = -x if "toy" in place else x + 1
    return b.finish(x.to("cpu"))


def test_it_runs_beside_the_cpu_and_a_gpu_and_is_explained_profiled_and_saved(tmp_path):
    program = devir.compile(through("toy:0", "cuda:0", "toy:1", "cpu"))
    x = np.arange(5, dtype=np.float32)
    copies = [(copy.origin, copy.device) for copy in program.explain().copies]
    assert copies == [("cpu", "toy:0"), ("toy:0", "cuda:0"), ("cuda:0", "toy:1"), ("toy:1", "cpu")]
    program.save(tmp_path / "toy.devir")
    with devir.emulate_cuda(1):
        for each in (program, devir.load(tmp_path / "toy.devir")):
            np.testing.assert_array_equal(each(x), -(-x + 1) + 1)
        assert [kernel.device for kernel in program.profile(x).kernels] == ["toy:0", "cuda:0", "toy:1", "cpu"]


def test_its_tensors_go_in_and_come_out():
    b = devir.Builder()
    program = devir.compile(b.finish((-b.input("x", (2,), device="toy")).to("toy")))
    result = program(devir.tensor(np.array([1, 2], np.float32), "toy:0"))
    assert (str(result.device), result.device.type, result.numpy().tolist()) == ("toy:0", 20, [-1, -2])


def test_an_op_that_it_has_no_kernel_for_is_refused():
    b = devir.Builder()
    with b.on("toy:0"), pytest.raises(devir.CompileError, match=r"'devir\.exp' op has no kernel on toy:0"):
        devir.compile(b.finish(b.input("x", (2,)).exp()))
