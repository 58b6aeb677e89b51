"""Each op's generated code against its NumPy reference, on the values and shapes that break compilers."""

import contextlib

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.dialect.constants import convert
from devir.dialect.definition.op import OPS
from devir.dialect.diagnostics import CompileError
from devir.dialect.ops.pointwise.arithmetic import Division, Logaddexp, Pow
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.pointwise.conditions import Checked
from devir.dialect.ops.pointwise.conversions import Bitcast, Cast
from devir.dialect.ops.pointwise.functions import Function, Gelu
from devir.runtime.dtypes import DType

from support.programs import assert_same, random_array, run

FLOATS = [0.0, -0.0, 1, -1, 0.1, -2.5, 3.5, 7, 300.7, -1e-40, 7e4, -3e9, 1e20, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -3, 7, 31, 64, 127, -128, 255, -(2**15), -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)]
ROUNDING = {DType.float64: 1e-14, DType.float32: 1e-6, DType.float16: 1e-3, DType.bfloat16: 8e-3}
POINTWISE = [op for op in OPS.values() if issubclass(op, Pointwise) and op not in (Cast, Bitcast, Checked)]


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    with devir.emulate_cuda(count=1):
        yield request.param


def awkward(dtype):
    return convert(np.array(FLOATS if dtype.is_float else INTEGERS), dtype)


def evaluate(build, arrays, device, symbolic=False):
    """The compiled results beside the reference's."""
    b = devir.Builder()
    shapes = [[f"n{size}" if symbolic and size != 1 else size for size in x.shape] for x in arrays]
    inputs = [b.input(f"x{at}", shapes[at], x.dtype, device) for at, x in enumerate(arrays)]
    with b.on(device):
        results = build(b, *inputs)
    module = b.finish(*(result.to("cpu") for result in results))
    assert results
    return zip(run(devir.compile(module), *arrays), reference.evaluate(module, *arrays), strict=True)


def assert_elements(actual, expected, exact, floor=0.1):
    """Errors count relative to the value, or to `floor` for smaller ones."""
    dtype = DType.of(expected.dtype)
    if exact:
        assert_same(actual, expected)
    actual, expected = (convert(np.asarray(x), DType.float64) for x in (actual, expected))
    if dtype.is_float:
        np.testing.assert_allclose(actual, expected, rtol=ROUNDING[dtype], atol=ROUNDING[dtype] * floor)
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("op", POINTWISE, ids=lambda op: op.name)
def test_pointwise(op, device):
    def build(b, *inputs):
        results = []
        for x in inputs:
            y = (
                b.where(x.eq(0), 1, x).cast(x.dtype)
                if issubclass(op, Division) and not x.dtype.is_float
                else x
            )
            operands = {1: [x], 2: [x[:, None], y], 3: [x[:, None] > 1, x[:, None], y]}[op.arity]
            with contextlib.suppress(CompileError):  # not defined on this dtype
                results.append(getattr(operands[0], op.name)(*operands[1:]))
        return results

    dtypes = [dtype for dtype in DType if dtype.is_float or dtype is DType.int32 or not op.floating]
    for actual, expected in evaluate(build, [awkward(dtype) for dtype in dtypes], device):
        exact = not issubclass(op, Function | Logaddexp | Pow) or expected.dtype.kind in "iu"
        # As in PyTorch, gelu adds 1 to a number near -1, so its error is relative to 1.
        assert_elements(actual, expected, exact, floor=1 if op is Gelu else 0.1)


@pytest.mark.parametrize("source", DType, ids=str)
def test_conversions(source, device):
    def build(b, x):
        same_size = [t for t in DType if t.itemsize == source.itemsize and DType.bool not in (t, source)]
        return [x.cast(dtype) for dtype in DType] + [x.bitcast(dtype=dtype) for dtype in same_size]

    for actual, expected in evaluate(build, [awkward(source)], device):
        assert_elements(actual, expected, exact=True)


STRUCTURED = {
    "reductions": lambda b, x: [x.sum(), x.sum(0), x.amax((0, 2)), x.amin(1, keepdim=True), x[:2].prod(0)],
    "rows": lambda b, x: [x.softmax(-1), x.softmax(0), x.layer_norm((1, 2)), x.mean(1)],
    "views": lambda b, x: [x.T, x.T.reshape(-1), x[1:, ::-2], x.pad(2, 3, -1), x.window(2, 3, 2, 2).sum(-1)],
    "concat": lambda b, x: [b.concat([-x[..., 20:], x[..., :20], x[..., :0]], -1), b.concat([x] * 9, 1)],
    "ordering": lambda b, x: [x.scan(2), x.scan(0, "maximum"), x.argsort(), x.argsort(1, descending=True)],
    "products": lambda b, x: [x @ x.transpose(1, 2), x.transpose(1, 2) @ x, (x[0, :1] @ x[1].T + 1).relu()],
    "one column": lambda b, x: [x[0] @ x[1, 0] + x[2, 0, 0], x @ x[0, 0]],
    "attention": lambda b, x: [
        x.attention(x, x, causal=True),
        x.attention(x[0], x[1], x[..., 0, None] > 0, 0.1),
    ],
    "gather": lambda b, x: [x[:, (x[0, 0] * 2).cast("int64")], x[b.arange(2)[:, None], b.arange(3) - 1]],
    "scatter": lambda b, x: [
        x.scatter([b.arange(4) % 3], x[:, 1:5], 1, combine=how) for how in ("replace", "add", "minimum")
    ],
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", STRUCTURED)
def test_structured(name, symbolic, device):
    x = random_array(np.random.default_rng(0), (3, 19, 70), DType.float32)
    for actual, expected in evaluate(STRUCTURED[name], [x], device, symbolic):
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 3, 13, 9), (20, 3, 5, 3), {"stride": (2, 1), "padding": (2, 1)}),
        ((1, 32, 9, 9), (70, 32, 3, 3), {"padding": 1}),
        ((2, 32, 7, 6), (8, 16, 2, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        ((2, 18, 11), (36, 1, 3), {"stride": 2, "padding": 1, "groups": 18}),
        ((1, 16, 4, 5, 6), (4, 16, 1, 2, 1), {"stride": 2}),
    ],
)
def test_convolution(shape, weight, options, device):
    def build(b, x, w):
        y = x.convolution(w, **options).relu()
        return [y, y.window(2, 2, 2).amax(3) + 1]

    arrays = [random_array(np.random.default_rng(0), each, DType.float32) for each in (shape, weight)]
    for actual, expected in evaluate(build, arrays, device):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16], ids=str)
def test_a_product_can_stay_unrounded(dtype, device):
    def build(b, x):
        return [x.matmul(x[0].T, rounded=False), x.convolution(x[..., :2], rounded=False), x @ x[0].T]

    x = random_array(np.random.default_rng(0), (2, 3, 20), dtype)
    *wide, _ = results = list(evaluate(build, [x], device))
    assert all(expected.dtype == np.float32 for _, expected in wide)
    for actual, expected in results:
        assert_elements(actual, expected, exact=False, floor=10)


def test_floats_that_a_kernel_makes_from_integer_constants(device):
    def build(b, x):
        from_index = b.arange(2**25 + 1)[-1].cast("float32")
        return [x.eq(np.inf), x.maximum(b.full((), 1e-12, x.dtype)), x.cast("float32") + from_index]

    for actual, expected in evaluate(build, [awkward(DType.bfloat16)], device):
        assert_elements(actual, expected, exact=True)


def test_nan_and_infinity_through_reductions(device):
    x = np.array([[1, np.nan, 3], [-np.inf] * 3, [np.inf, 0, -np.inf], [0, -np.inf, 1]], np.float32)

    def build(b, x):
        return [x.amax(1), x.amin(0), x.sum(1), x.softmax(), x.argsort(), x.argsort(descending=True)]

    for actual, expected in evaluate(build, [x], device):
        assert_same(actual, expected, 1e-6)


def test_a_query_that_sees_no_key_gives_zeros(device):
    x, mask = np.ones((1, 2, 16), np.float32), np.array([[False, False], [True, False]])
    ((actual, _),) = evaluate(lambda b, x, mask: [x.attention(x, x, mask)], [x, mask], device)
    assert_same(actual, np.array([[[0] * 16, [1] * 16]], np.float32))


def test_a_long_sum_keeps_its_precision(device):
    x = np.full((1 << 18, 3), 0.1, np.float32)
    for actual, expected in evaluate(lambda b, x: [x.sum(), x.sum(0)], [x], device):
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, i: [b.arange(3).gather(i + 3)], "index out of range"),
        (lambda b, i: [b.arange(3).gather(i - 1)], "index out of range"),
        (lambda b, i: [i[i - 2**40]], "index out of range"),
        (lambda b, i: [i.scatter([i + 2**40], i)], "index out of range"),
        (lambda b, i: [7 // i], "division by zero"),
        (lambda b, i: [7 % i], "division by zero"),
        (lambda b, i: [i.checked(i > 0, message="not positive")], "not positive"),
    ],
)
def test_bad_data_is_an_error_that_names_the_line(build, message, device):
    with pytest.raises(devir.Error, match=f"test_ops.py:.*{message}"):
        evaluate(build, [np.array([1, 0, 2])], device)


def test_lanes_past_the_end_raise_no_error(device):
    def build(b, i):
        return [7 // i, (7 // i).pad(0, 3, 3), i.gather(i - 1)]

    for actual, expected in evaluate(build, [np.arange(1, 20)], device, symbolic=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("size", [2, 8, 21])
@pytest.mark.parametrize("pads", [False, True])
def test_one_looked_up_element_among_others(size, pads, device):
    def build(b, x, i):
        one = x.gather(i).slice(0, 1, 2) + 3
        return [one.pad(0, size, 1) if pads else b.concat([x.slice(0, 0, size), one])]

    for actual, expected in evaluate(build, [np.arange(50, dtype=np.float32), np.array([9, 4, 7])], device):
        assert_same(actual, expected)
