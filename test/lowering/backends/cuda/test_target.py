"""Which architectures a program is built for, and which code a GPU gets."""

import re
import sys

import numpy as np
import pytest

import devir
from devir.lowering.backends.cuda import target
from devir.lowering.backends.cuda.function import kernel_function
from devir.lowering.backends.cuda.ptx import compile_kernels
from devir.lowering.backends.cuda.warp import instructions
from devir.runtime.cuda.driver.interface import Properties
from devir.runtime.cuda.driver.modules import architecture_of, choose_modules
from devir.runtime.plan import CudaCode, Launch, Literal

from support import fake_cupy
from support.cuda_cases import build
from support.gpu_kernels import assembled, cuda_code, kernel_module
from support.mixed_devices import rebuilt
from support.programs import run


def negation(**options):
    return devir.compile(build(lambda x: -x, (4,)), **options)


def architectures(code):
    return [architecture_of(ptx) for ptx in code.ptx]


def test_only_kernels_that_differ_are_compiled_twice():
    assert architectures(cuda_code(negation())) == [75]
    with kernel_module() as kernels:
        with kernel_function(kernels, "plain", []) as code:
            code.barrier()
        with kernel_function(kernels, "copying", []) as code:
            instructions.commit_copies(code)
        both = compile_kernels(kernels)
    assert architectures(both) == [75, 80]
    assert [re.findall(r"\.entry (\w+)", ptx) for ptx in both.ptx] == [["plain", "copying"], ["copying"]]
    assert ["cp.async" in ptx for ptx in both.ptx] == [False, True]


@pytest.mark.parametrize("name", target.TARGETS)
def test_ptxas_accepts_each_target(name):
    program = negation(gpu_target=name)
    assert architectures(cuda_code(program)) == [target.TARGETS[name]] and assembled(program, name)


def test_the_ir_states_the_target():
    text = str(devir.to_ir(build(lambda x: -x, (4,)), gpu_target="sm_90"))
    assert architectures(cuda_code(devir.compile(text))) == [90]
    assert architectures(cuda_code(devir.compile(text, gpu_target="sm_86"))) == [86]


@pytest.mark.parametrize("name", ["sm_70", "80", 80, ["sm_80"]])
def test_an_unknown_target(name):
    with pytest.raises(devir.Error, match=r"unknown GPU target .*; use one of sm_75, sm_80"):
        negation(gpu_target=name)


@pytest.mark.parametrize(
    ("capability", "chosen"),
    [((7, 5), {75: ["a", "b"]}), ((8, 0), {75: ["a"], 80: ["b"]}), ((12, 0), {75: ["a"], 80: ["b"]})],
)
def test_a_gpu_gets_the_newest_form_that_it_can_run(capability, chosen):
    code = CudaCode((".target sm_75\n.entry a() .entry b()", ".target sm_80\n.entry b()"), "", {})
    modules = choose_modules(code, ["a", "b"], Properties("G", 0, capability))
    assert {architecture_of(ptx): names for ptx, names in modules} == chosen


@pytest.mark.parametrize(
    ("capability", "remedy"), [((8, 6), "sm_86; compile it with gpu_target='sm_86'"), ((7, 0), "needs sm_75")]
)
def test_a_gpu_that_is_too_old(capability, remedy):
    code = cuda_code(negation(gpu_target="sm_90"))
    with pytest.raises(devir.Error, match=f"compiled for sm_90 and later, but G is .*{remedy}"):
        choose_modules(code, list(code.emulated), Properties("G", 0, capability))


@pytest.mark.parametrize("nbytes", [48 << 10, 64 << 10])
def test_the_cupy_driver_opts_in_to_much_shared_memory(nbytes, monkeypatch):
    """The fake refuses a launch beyond 48 KiB that has not."""
    fake_cupy.install(monkeypatch, sys.modules)
    program = negation()
    (slot,) = (step.geometry[2] for step in program.plan.flat_steps() if isinstance(step, Launch))
    bindings = [Literal(slot, nbytes) if each == Literal(slot, 0) else each for each in program.plan.bindings]
    assert Literal(slot, nbytes) in bindings
    (result,) = run(rebuilt(program, bindings=tuple(bindings)), np.ones(4, np.float32))
    assert result.numpy().tolist() == [-1] * 4
