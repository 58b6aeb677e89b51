"""The binding of cuBLASLt against its header, and against a strict fake."""

import ctypes
import re
import sys

import pytest

from devir.runtime.cuda.libraries import cublaslt

from support import fake_cupy
from support.cuda_cases import build
from support.fake_cublas import ATTRIBUTES
from support.gpu_kernels import nvidia_file
from support.products import check, compile_with, linear

NUMBERS = {
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
}


@pytest.fixture(scope="module")
def header():
    return nvidia_file("*/include/cublasLt.h").read_text()


def ctype(declaration, header):
    written = declaration.split()[0]
    is_pointer = re.search(r"[*\[]|Stream", declaration) or re.search(rf"\* {written};", header)
    return ctypes.c_void_p if is_pointer else NUMBERS.get(written, ctypes.c_int)


def test_the_functions_agree_with_the_header(header):
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    for name, declared in cublaslt.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\);", code, re.DOTALL)[1].split(",")
        assert list(declared) == [ctype(each, code) for each in parameters], name
    fields = re.search(r"{([^{]*);\s*} cublasLtMatmulHeuristicResult_t", code)[1].split(";")
    assert [name for name, _ in cublaslt.HeuristicResult._fields_] == [
        re.findall(r"\w+", each)[1] for each in fields
    ]
    assert re.search(r"uint64_t data\[8\];\s*} cublasLtMatmulAlgo_t", code)
    assert ctypes.sizeof(cublaslt.HeuristicResult) == 64 + 8 + 4 + 4 + 16


def test_the_constants_agree_with_the_header(header):
    for name, value in vars(cublaslt).items():
        if name.isupper() and isinstance(value, int):
            assert re.search(rf"CUBLASLT_{name} = {value},", header), name
    prefixes = {
        "MatmulDesc": "MATMUL_DESC",
        "MatrixLayout": "MATRIX_LAYOUT",
        "MatmulPreference": "MATMUL_PREF",
    }
    for kind, attributes in ATTRIBUTES.items():
        for number, nbytes in attributes.items():
            end = re.search(rf"CUBLASLT_{prefixes[kind]}_\w+ = {number},", header).start()
            comment = header[header.rindex("/**", 0, end) : end]
            assert re.search({4: "int32_t", 8: r"int64_t|void \*"}[nbytes], comment), (kind, number)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (linear, [(9, 5), (7, 5), (7,), (9, 7)]),
        (lambda a, b: a[:, 1:].transpose(1, 2) @ b, [(3, 6, 9), (3, 5, 7)]),
    ],
)
def test_a_product_runs_through_the_binding(function, shapes, monkeypatch):
    fake_cupy.install(monkeypatch, sys.modules, memory=64 << 20)
    module = build(function, *shapes, dtype="float16")
    program = compile_with(module, "cublaslt")
    for _ in range(3):
        arguments = check(program, module, shapes, "float16")
    assert [each.kernel for each in program.profile(*arguments).kernels] == ["cublaslt_matmul"]
