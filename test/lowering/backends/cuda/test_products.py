"""Each method for a product on a GPU gives the reference's answer, and the sizes choose among them."""

import functools
import math

import numpy as np
import pytest
import torch

import devir
from devir.dialect import reference
from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.ops.quantized.weights import QuantizedMatmul
from devir.lowering.backends.cuda.attention.kernel import FEW_QUERIES
from devir.lowering.quantization.rounding import rounded
from devir.runtime.dtypes import DType
from devir.runtime.plan import LibraryCall

from support.cuda_cases import build
from support.products import (
    TILES,
    channels_last_convolution,
    check,
    compile_with,
    gated,
    launches,
    linear,
    normed,
)
from support.programs import TOLERANCES, assert_same, random_array, run


@pytest.fixture(autouse=True, scope="module")
def emulated():
    with devir.emulate_cuda():
        yield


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
    "padded": (lambda a, b: a.pad(1, 2, 1) @ b, (5, 7), (10, 3), 1),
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


@pytest.mark.parametrize(
    ("image", "weight", "options", "count"),
    [
        ((2, 9, 11, 16), (40, 3, 3, 16), {"padding": 1}, 1),
        ((1, 13, 12, 12), (9, 3, 2, 12), {"stride": (2, 3), "padding": (2, 0), "dilation": (2, 1)}, 1),
        ((2, 8, 7, 9), (5, 2, 2, 9), {"padding": 1}, 1),
        ((2, 15, 14, 3), (8, 7, 7, 3), {"stride": 2, "padding": 3}, 2),  # Its channels are padded first.
        ((2, 6, 7, 24), (30, 3, 3, 8), {"padding": 1, "groups": 3}, 1),
        ((2, 6, 7, 16), (16, 3, 3, 4), {"padding": 1, "groups": 4}, 1),
        ((2, 9, 7, 24), (24, 5, 5, 1), {"padding": 2, "stride": 2, "groups": 24}, 1),
        ((3, 50, 8), (10, 5, 8), {"padding": 4, "dilation": 2}, 1),
        ((1, 4, 5, 6, 8), (12, 3, 3, 3, 8), {"padding": 1}, 1),
        ((1, 2, 2, 8), (12, 3, 3, 8), {"padding": 1}, 1),
    ],
)
def test_a_convolution_stores_no_windows(image, weight, options, count):
    module = build(functools.partial(channels_last_convolution, **options), image, weight, dtype="float16")
    program = devir.compile(module)
    check(program, module, (image, weight), "float16")
    scratch = program.explain().devices["cuda:0"].scratch
    assert scratch <= (count - 1) * 4 * math.prod(image) * 2


def test_a_convolution_of_any_size():
    convolution = functools.partial(channels_last_convolution, padding=1)
    module = build(convolution, ("b", "h", "w", 8), (16, 3, 3, 8), dtype="bfloat16")
    program = devir.compile(module)
    for image in [(1, 1, 1, 8), (2, 7, 5, 8), (0, 3, 3, 8)]:
        check(program, module, (image, (16, 3, 3, 8)), "bfloat16")


@pytest.mark.parametrize("method", TILES[:2])
def test_float32_is_as_accurate_as_eager(method):
    program, rng = (
        compile_with(build(lambda a, b: a @ b.T, (40, "k"), (40, "k")), method),
        np.random.default_rng(0),
    )
    # With inputs of one sign, errors that lean one way add up.
    for depth, least in ((3, -1), (30, -1), (33, -1), (2048, 0)):
        a, b = rng.uniform(least, 1, (2, 40, depth)).astype(np.float32)
        exact = a.astype(np.float64) @ b.T.astype(np.float64)
        # Eager's threads on a GPU add in order.
        eager = np.cumsum(a[:, None] * b, axis=-1, dtype=np.float32)[..., -1]
        assert np.linalg.norm(run(program, a, b)[0].numpy() - exact) <= np.linalg.norm(eager - exact)


def test_float32_has_the_infinities_and_nans_of_eager():
    largest, quiet = np.finfo(np.float32).max, np.array(0x7FFFFFFF, np.int32).view(np.float32)
    values = np.array([np.inf, -np.inf, np.nan, quiet, largest, -largest, 0, 1, -0.3, 1e-30], np.float32)
    a, b = (np.column_stack([values, np.full((10, 39), rest, np.float32)]) for rest in (1, 2))
    eager = (torch.from_numpy(a) @ torch.from_numpy(b).T).numpy()
    program = devir.compile(build(lambda a, b: a @ b.T, a.shape, b.shape))
    np.testing.assert_allclose(run(program, a, b)[0].numpy(), eager, rtol=1e-6)


def test_tf32_is_used_only_where_pytorch_allows_it(request):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    small, large = torch.full((40, 40), 1 + 2**-12), torch.empty(2048, 2048)
    for precision, expected in (("ieee", small), ("tf32", torch.ones(40, 40))):
        flags.fp32_precision = precision
        program = devir.compile(lambda a, b: a @ b, (small, torch.eye(40)), device="cuda:0")
        assert torch.equal(program(small, torch.eye(40)), expected)
        steps = devir.compile(lambda a: a @ a, (large,), device="cuda:0").plan.flat_steps()
        assert [step.routine.tf32 for step in steps if isinstance(step, LibraryCall)] == [precision == "tf32"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_product_runs_on_sm_75(dtype):
    shapes = (33, 40), (35, 40), (35,), (33, 35)
    module = build(linear, *shapes, dtype=dtype)
    check(devir.compile(module, gpu_target="sm_75"), module, shapes, dtype)


@pytest.mark.parametrize("rows", [2, 40])
def test_narrow_weights_widen_as_they_are_loaded(rows):
    def quantized(x, weight, scales):
        return x @ (weight.cast(x.dtype).reshape(24, 2, 32) * scales).reshape(24, 64).T

    typed = ((rows, 64), "float16"), ((24, 64), "int8"), ((24, 2, 1), "float16")
    module = build(quantized, *typed)
    program, rng = devir.compile(module), np.random.default_rng(0)
    arguments = [random_array(rng, shape, DType[dtype]) for shape, dtype in typed]
    assert_same(
        run(program, *arguments)[0], reference.evaluate(module, *arguments)[0], TOLERANCES[DType.float16]
    )
    assert launches(program) == 1


@pytest.mark.parametrize(
    ("bits", "group", "dtype", "method", "m", "n", "k"),
    [
        (8, 64, "bfloat16", "gemv", 3, 37, 203),
        (4, 80, "float16", "gemv", 1, 5, 1048),
        (4, 88, "bfloat16", "mma_64x64", 67, 35, 168),
        (8, 40, "float32", "mma_32x32", 7, 33, 131),
    ],
)
def test_quantized_weights_at_awkward_sizes(bits, group, dtype, method, m, n, k):
    form = BlockFormat(bits, group)
    module = build(
        lambda x, rows: x.builder.emit(QuantizedMatmul(bits, group), x, rows),
        ((m, k), dtype),
        ((n, form.blocks(k) * form.words), "int32"),
    )
    program, rng = compile_with(module, method), np.random.default_rng(0)
    arguments = random_array(rng, (m, k), DType[dtype]), rounded(rng.normal(size=(n, k)), form)
    (found,), (wanted,) = run(program, *arguments), reference.evaluate(module, *arguments)
    assert_same(found, wanted, TOLERANCES[DType[dtype]])
    assert launches(program) == 1


def test_cublaslt_adds_the_bias_of_a_16_bit_model():
    layer = torch.nn.Linear(2048, 1024, dtype=torch.bfloat16)
    x = torch.empty(1024, 2048, dtype=torch.bfloat16)
    assert launches(devir.compile(layer, (x,), device="cuda:0")) == 1


def test_a_large_gate_stays_in_one_launch_for_as_many_rows_as_attention_splits_its_keys():
    for rows, count in ((FEW_QUERIES, 1), (FEW_QUERIES + 1, 2)):
        assert launches(devir.compile(build(gated, (rows, 4096), (8192, 4096), dtype="bfloat16"))) == count


def test_a_pool_before_a_product_is_not_repeated_in_each_block():
    shapes = (1, 16, 49), (8, 16)
    module = build(lambda x, weight: x.mean(2) @ weight.T, *shapes)
    program = devir.compile(module)
    check(program, module, shapes, "float32")
    assert launches(program) == 2


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_reshape_that_is_checked_at_the_call_is_no_gate(device):
    shapes = ("m", 8), (8, 6), ("n", 4)
    module = build(lambda a, b, c: (a @ b).reshape(c.shape) + c, *shapes)
    check(devir.compile(str(module).replace("cuda:0", device)), module, [(2, 8), (8, 6), (3, 4)], "float32")
