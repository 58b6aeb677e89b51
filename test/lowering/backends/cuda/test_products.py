"""Each method for a product on a GPU gives the reference's answer, and the sizes choose among them."""

import numpy as np
import pytest

import devir
from devir.runtime.plan import LibraryCall

from support.cuda_cases import build
from support.products import TILES, check, compile_with, launches, linear
from support.programs import run


@pytest.fixture(autouse=True, scope="module")
def emulated():
    with devir.emulate_cuda():
        yield


def gated(x, weight):
    both = x @ weight.T
    half = both.shape[-1] // 2
    return both[..., :half].tanh() * both[..., half:]


def normed(x, gain, weight):
    return gated(x.layer_norm() * gain, weight)


@pytest.mark.parametrize(
    ("method", "dtype", "m", "n", "k"),
    [
        ("gemv", "bfloat16", 1, 37, 1048),
        ("gemv", "float32", 3, 5, 131),
        ("gemv", "float16", 4, 2050, 24),
        ("mma_32x32", "bfloat16", 33, 40, 648),
        ("mma_32x32", "float32", 7, 35, 131),
        ("mma_64x64", "float16", 65, 72, 268),
        ("mma_64x64", "float32", 70, 66, 100),
        ("mma_128x64", "bfloat16", 130, 67, 45),
        ("mma_128x128", "bfloat16", 131, 136, 168),
        ("cublaslt", "bfloat16", 9, 7, 5),
        ("cublaslt", "float32", 9, 7, 5),
        ("cublas", "float16", 9, 7, 5),
    ],
)
def test_a_linear_layer_at_awkward_sizes(method, dtype, m, n, k):
    shapes = (m, k), (n, k), (n,), (m, n)
    module = build(linear, *shapes, dtype=dtype)
    program = compile_with(module, method)
    check(program, module, shapes, dtype)
    assert launches(program) == (2 if method == "cublas" else 1)


@pytest.mark.parametrize("method", ["gemv", *TILES[::3], "cublaslt"])
def test_a_norm_before_and_a_gate_after(method):
    shapes = (3, 72), (72,), (2 * 76, 72)
    module = build(normed, *shapes, dtype="float16")
    program = compile_with(module, method)
    check(program, module, shapes, "float16")
    assert launches(program) == {"gemv": 1, "cublaslt": 3}.get(method, 2)


def transposed(x):
    return x.transpose(-1, -2)


# Each with the kernels that it needs beside its one cuBLAS call.
PRODUCTS = {
    "plain": (lambda a, b: a @ b, (5, 7), (7, 3), 0),
    "both transposed": (lambda a, b: a.T @ b.T, (7, 5), (3, 7), 0),
    "vectors": (lambda a, b: a[:, :1].T @ b[:, 2:3], (7, 5), (7, 3), 0),
    "sliced": (lambda a, b: a[1:, 2:9] @ b[::2], (5, 10), (14, 3), 0),
    "batched": (lambda a, b: a @ transposed(b), (2, 3, 5, 7), (2, 3, 4, 7), 0),
    "one right matrix": (lambda a, b: a @ b, (2, 3, 5, 7), (7, 4), 0),
    "one right matrix, left transposed": (lambda a, b: transposed(a) @ b, (3, 7, 5), (7, 4), 0),
    "one left matrix": (lambda a, b: a @ b, (5, 7), (3, 7, 4), 0),
    "grouped heads": (lambda a, b: a @ b, (2, 3, 5, 7), (2, 1, 7, 4), 0),
    "heads of one sequence": (lambda a, b: a.permute(1, 0, 2) @ b.permute(1, 2, 0), (5, 3, 8), (6, 3, 8), 0),
    "two batch strides": (lambda a, b: a.permute(0, 2, 1, 3) @ b, (2, 5, 3, 8), (2, 3, 8, 4), 1),
    "partly broadcast": (lambda a, b: a @ b, (2, 3, 5, 7), (3, 7, 4), 1),
    "strided both ways": (lambda a, b: a[::2, ::2] @ b, (6, 14), (7, 3), 1),
    "flipped": (lambda a, b: a.flip(0) @ b, (5, 7), (7, 3), 1),
    "repeated rows": (lambda a, b: a.broadcast(5, 7) @ b, (7,), (7, 3), 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_are_read_in_place(name):
    """By a generated kernel always, and by cuBLAS, which takes float64, where it can."""
    function, *shapes, kernels = PRODUCTS[name]
    for dtype, count in (("float16", 1), ("float64", 1 + kernels)):
        module = build(function, *shapes, dtype=dtype)
        program = devir.compile(module)
        check(program, module, shapes, dtype)
        assert launches(program) == count


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_products_of_any_size(dtype):
    module = build(lambda a, b: a @ transposed(b), ("b", "m", "k"), ("b", "n", "k"), dtype=dtype)
    program = devir.compile(module)
    empty = (2, 3, 4, 0), (2, 9, 4, 0), (0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)
    for b, m, n, k in [(2, 3, 4, 5), (1, 1, 1, 1), (2, 35, 33, 16), (1, 300, 300, 301), *empty]:
        arguments = check(program, module, [(b, m, k), (b, n, k)], dtype)
        assert program.profile(*arguments).launches == (b * m * n > 0)


def test_the_rows_of_each_call_choose_the_method():
    module = build(
        lambda x, gain, w: (x.layer_norm() * gain) @ w.T, ("m", 512), (512,), (1024, 512), dtype="float16"
    )
    program = devir.compile(module)
    assert launches(program) == 2
    names = {}
    for rows in (1, 4, 5, 2049):
        arguments = check(program, module, [(rows, 512), (512,), (1024, 512)], "float16")
        names[rows] = [each.kernel for each in program.profile(*arguments).kernels]
    assert len(names[1]) == 1 and names[1] == names[4]
    assert names[5][1].endswith("_matmul") and names[2049] == [names[5][0], "cublaslt_matmul"]


def test_sizes_beyond_cublas_get_a_kernel_or_an_error():
    for dtype in ("float16", "float64"):
        static = devir.compile(build(lambda a, b: a @ b, (1, 2**31), (2**31, 1), dtype=dtype))
        assert not any(isinstance(step, LibraryCall) for step in static.plan.flat_steps())
    dynamic = devir.compile(build(lambda a, b: a @ b, ("m", "k"), ("k", "n"), dtype="float64"))
    with pytest.raises(devir.Error, match="2147483648, but cuBLAS takes at most 2147483647"):
        run(dynamic, np.zeros((0, 2**31)), np.zeros((2**31, 0)))
