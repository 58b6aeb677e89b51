"""The PTX is what a real GPU wants, as far as `ptxas` and reading it can tell."""

import re
import sys
from types import SimpleNamespace as Namespace

import numpy as np
import pytest

import devir
from devir.dialect.definition.op import OPS
from devir.dialect.ops.pointwise.functions import Function
from devir.lowering.backends.cuda import ptx
from devir.runtime.plan import Launch

from support.cuda_cases import CASES, build
from support.gpu_kernels import assembled, cuda_code, lowered
from support.programs import run

# For huge arguments, libdevice reduces the angle in a small array.
TRIGONOMETRIC = {"sin", "cos", "tan"}


def ptx_of(program):
    (text,) = cuda_code(program).ptx
    return text


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", CASES)
def test_ptxas_needs_no_local_memory(name, architecture):
    kernels = assembled(CASES[name].program, architecture).values()
    assert {(kernel.local_bytes, kernel.spills) for kernel in kernels} == {(0, 0)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice_has_every_function(dtype):
    functions = {op.name: op.arity for op in OPS.values() if issubclass(op, Function)} | {"fmod": 2, "pow": 2}

    def apply_each(x):
        return tuple(getattr(x, name)(*[-x] * (arity - 1)) for name, arity in functions.items())

    program = devir.compile(build(apply_each, (1,), dtype=dtype))
    assert ".extern" not in ptx_of(program)
    for name, kernel in assembled(program, "sm_90").items():
        assert kernel.spills == 0 and (kernel.local_bytes == 0 or name.split("_")[1] in TRIGONOMETRIC), name


def accesses(name, kind):
    """The bytes of each load from, or store to, global memory."""
    found = re.findall(rf"\b{kind}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx_of(CASES[name].program))
    return {int(lanes or 1) * int(bits) // 8 for lanes, bits in found}


@pytest.mark.parametrize(
    ("name", "loads", "stores"),
    [
        ("pointwise", {16}, {16}),
        ("float64", {16}, {16}),
        ("pointwise with a tail", {16, 2}, {16, 2}),
        ("pointwise of any size", {16, 4}, {16, 4}),
        ("bytes", {16, 1}, {16, 1}),
        ("heads", {16}, {16}),
        ("softmax by a warp", {16}, {16}),
        ("softmax of columns", {16}, {16}),
        ("layer norm", {16}, {16}),
        ("layer norm in bfloat16", {16}, {16}),
        ("embedding", {16, 8}, {16, 8}),  # the index, and the fault word
    ],
)
def test_accesses_are_16_bytes_wide_where_they_can_be(name, loads, stores):
    assert (accesses(name, "ld"), accesses(name, "st")) == (loads, stores)


@pytest.mark.parametrize(
    ("name", "shuffles", "has_barriers"),
    [
        ("softmax of short rows", 2 * 2, False),
        ("softmax by a warp", 2 * 5, False),
        ("softmax by a block", 2 * 5, True),
    ],
)
def test_a_row_has_as_many_threads_as_its_length_repays(name, shuffles, has_barriers):
    text = ptx_of(CASES[name].program)
    assert text.count("shfl.sync.bfly") == shuffles
    assert ("bar.sync" in text) == (".shared" in text) == has_barriers


def test_a_norm_reads_its_row_once():
    assert ptx_of(CASES["layer norm in bfloat16"].program).count("ld.global") * 32 * 8 == 1024


def test_a_full_reduction_fills_the_gpu():
    program = devir.compile(build(lambda x: x.sum(), (2**26,)))
    literals = {binding.slot: getattr(binding, "value", None) for binding in program.plan.bindings}
    blocks = [literals[step.geometry[0]] for step in program.plan.flat_steps() if isinstance(step, Launch)]
    assert blocks == [1024, 1]


def test_exact_arithmetic_is_not_contracted_approximated_or_flushed():
    text = ptx_of(devir.compile(build(lambda x, y: ((x * y + x) / y).sqrt().cast("float16"), (1,), (1,))))
    arithmetic = set(re.findall(r"^\t((?:add|mul|div|sqrt|fma|cvt)\S*\.f32)", text, re.MULTILINE))
    assert arithmetic == {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32", "cvt.rn.f16.f32"}


def test_libdevice_is_found_in_wheels_of_either_release_and_then_elsewhere(monkeypatch, tmp_path):
    monkeypatch.setattr(
        ptx.importlib.util, "find_spec", lambda name: Namespace(submodule_search_locations=[tmp_path])
    )
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", Namespace(find_bitcode_lib="/toolkit/{}.bc".format))
    assert str(ptx.find_libdevice()) == "/toolkit/device.bc"
    for wheel in ("cuda_nvcc", "cu13"):
        path = tmp_path / wheel / "nvvm/libdevice/libdevice.10.bc"
        path.parent.mkdir(parents=True)
        path.touch()
        assert ptx.find_libdevice() == path


def test_without_libdevice_a_program_still_runs_emulated(monkeypatch, tmp_path):
    monkeypatch.setattr(ptx, "find_libdevice", lambda: None)
    program = devir.compile(build(lambda x: x.exp(), (3,)))
    with devir.emulate_cuda(count=1):
        np.testing.assert_allclose(run(program, np.ones(3, np.float32))[0].numpy(), np.e, rtol=1e-6)
    with pytest.raises(devir.Error, match=r"install devir\[cuda\]"):
        program.save(tmp_path / "exp.devir")


@pytest.mark.parametrize(("rows", "bits"), [(1000, 32), (2**22, 64)])
def test_indices_have_32_bits_where_the_sizes_allow(rows, bits):
    module = build(lambda x: x[:, 1:] + 1, (rows, 2002))
    text = str(lowered(module)).partition("gpu.module")[2]
    assert set(re.findall(r"arith\.remui .* : i(\d+)", text)) == {str(bits)}
