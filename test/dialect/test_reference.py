"""Each op's NumPy meaning against eager PyTorch."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import devir
from devir.dialect.builders.builder import ModuleBuilder
from devir.dialect.definition.op import OPS
from devir.dialect.ops.pointwise import arithmetic, functions
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.parse import reader
from devir.dialect.reference import evaluate
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

from support.awkward import assert_same_bits, awkward_values, host_array, torch_dtype, torch_tensor


def trunc_divide(a, b):
    """For 16-bit tensors PyTorch rounds the quotient first. That is `div` and then `trunc`, not this op."""
    wide = torch_dtype(DType.of(a.dtype).compute)
    return torch.div(a.to(wide), b.to(wide), rounding_mode="trunc").to(a.dtype)


RENAMED = {
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "mul_tensor": torch.mul,
    "trunc_divide": trunc_divide,
    "gelu": F.gelu,
}
POINTWISE = [
    op
    for op in OPS.values()
    if issubclass(op, Pointwise) and op.name not in ("bitcast", "cast", "checked", "where")
]


def reference(function, *arrays):
    builder = ModuleBuilder()
    inputs = [
        builder.argument(f"x{at}", TensorType(x.shape, DType.of(x.dtype))) for at, x in enumerate(arrays)
    ]
    return evaluate(builder.returning([function(*inputs)]), *arrays)[0]


def eager(function, *arrays):
    """Strided inputs take PyTorch's scalar loops. Its vector ones differ from them on some awkward values."""
    return host_array(function(*(torch_tensor(np.stack([array] * 2, -1))[..., 0] for array in arrays)))


def assert_close(actual, expected, message=""):
    """PyTorch's own tolerance for the dtype. NaNs and infinities must be in the same places."""
    torch.testing.assert_close(
        torch_tensor(actual), torch_tensor(expected), equal_nan=True, msg=lambda text: f"{message}: {text}"
    )


def operands(op, dtype):
    """Every pair of awkward values, then rank 0, then nothing."""
    a = b = awkward_values(dtype)
    if issubclass(op, arithmetic.Division) and not dtype.is_float:
        # Dividing the least integer by -1 traps in PyTorch.
        a, b = a[a != a.min()], b[b != 0]
    grid = [grid.ravel() for grid in np.meshgrid(a, b)] if op.arity == 2 else [a]
    return [grid, [np.array(values[-1]) for values in grid], [values[:0] for values in grid]]


@pytest.mark.parametrize("op", POINTWISE, ids=lambda op: op.name)
def test_pointwise(op):
    theirs = RENAMED.get(op.name) or getattr(torch, op.name)
    compared = 0
    for dtype in DType:
        for arrays in operands(op, dtype)[: 3 if dtype in (DType.int8, DType.bfloat16) else 1]:
            try:
                expected = eager(theirs, *arrays)
            except RuntimeError:  # PyTorch does not define it on this dtype
                break
            actual = reference(lambda x, *others: getattr(x, op.name)(*others), *arrays)
            rounded = issubclass(op, functions.Function | arithmetic.Pow)
            (assert_close if rounded else assert_same_bits)(actual, expected, str(dtype))
            compared += 1
    assert compared >= 6


@pytest.mark.parametrize("source", DType, ids=str)
def test_cast(source):
    for target in DType:
        values = awkward_values(source)
        if source.is_float and target.is_integer:  # out of range, PyTorch's answer depends on the CPU
            values = values[np.abs(values.astype(np.float64)) < 100]
        expected = eager(lambda x: x.to(torch_dtype(target)), values)  # noqa: B023
        assert_same_bits(reference(lambda x: x.cast(target), values), expected, str(target))  # noqa: B023


def test_mixed_dtypes():
    for a, b in itertools.product(DType, repeat=2):
        x, y = np.arange(-3, 3).astype(a.numpy), np.arange(6)[::-1].astype(b.numpy)
        assert_same_bits(reference(lambda x, y: x + y, x, y), eager(torch.add, x, y))
        chosen = reference(lambda x, y: x.builder.where(x < y, x, y), x, y)
        assert_same_bits(chosen, eager(lambda x, y: torch.where(x < y, x, y), x, y))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_reductions(name, dtype):
    values = awkward_values(dtype)
    if name == "mean" and dtype.is_float:  # the reference sums in float64, and PyTorch's sum overflows
        values = values[abs(values) != torch.finfo(torch_dtype(dtype)).max]
    pairs = np.stack(np.meshgrid(values, values), -1)
    for x, keepdim in itertools.product([pairs, pairs[:0], pairs[..., :0]], [False, True]):
        ours, theirs = (lambda x: getattr(x, name)(2, keepdim),) * 2  # noqa: B023
        try:
            expected = eager(theirs, x)
        except (RuntimeError, IndexError):
            with pytest.raises(devir.Error):
                reference(ours, x)
        else:
            assert_close(reference(ours, x), expected)


ROWS = np.array(
    [[1, 2, 3], [-0.0, 0, 0], [1e4, -1e4, 0], [-math.inf, 0, 1], [-math.inf] * 3, [math.nan, 0, 1]], "f4"
)
BLOCK = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
MASK = np.array([[True, False, True], [False] * 3, [True] * 3])
attend = F.scaled_dot_product_attention

# The op, as the builder and as PyTorch write it if that differs, and its inputs.
STRUCTURED = [
    ("gelu", lambda x: x.gelu(approximate=True), lambda x: F.gelu(x, approximate="tanh"), BLOCK),
    ("softmax", lambda x: x.softmax(1), None, ROWS),
    ("softmax", lambda x: x.softmax(1), None, ROWS[:, :0]),
    ("layer_norm", lambda x: x.layer_norm(), lambda x: F.layer_norm(x, [3]), ROWS),
    ("layer_norm", lambda x: x.layer_norm((1, 2), 0.5), lambda x: F.layer_norm(x, [3, 4], eps=0.5), BLOCK),
    ("matmul", lambda a, b: a @ b, None, BLOCK, BLOCK[0].T),
    ("matmul", lambda a, b: a @ b, None, ROWS, ROWS[0]),
    ("matmul", lambda a, b: a @ b, None, ROWS[:, :0], ROWS[:0]),
    ("matmul", lambda a: a @ a, None, np.full((2, 2), 101, np.int8)),
    ("attention", lambda q, m: q.attention(q, q, m), lambda q, m: attend(q, q, q, m), BLOCK, MASK),
    (
        "attention",
        lambda q, m: q.attention(q, q, m, 2.0),
        lambda q, m: attend(q, q, q, m, scale=2.0),
        BLOCK,
        ROWS[:3],
    ),
    (
        "attention",
        lambda k: k[:, :2].attention(k, k, causal=True),
        lambda k: attend(k[:, :2], k, k, is_causal=True),
        BLOCK,
    ),
    ("reshape", lambda x: x.reshape(-1, 2), None, BLOCK),
    ("reshape", lambda x: x.reshape(()), None, ROWS[:1, :1]),
    ("permute", lambda x: x.permute(2, 0, 1), None, BLOCK),
    ("flip", lambda x: x.flip((0, 2)), None, BLOCK),
    ("broadcast", lambda x: x.broadcast(2, 6, 0), lambda x: x.expand(2, 6, 0), ROWS[:, :1]),
    ("slice", lambda x: x[:, 1::2], None, BLOCK),
    (
        "concat",
        lambda *xs: xs[0].builder.concat(xs, 1),
        lambda *xs: torch.cat(xs, 1),
        ROWS,
        ROWS[:, :0],
        ROWS,
    ),
    ("gather", lambda x, i: x[:, i], None, BLOCK, np.array([[2, 0], [0, 1]])),
    ("checked_index", lambda x, i: x[:, i, i], None, BLOCK, np.array([-3, 2, -1], np.int32)),
    ("copy", lambda x: x.to("cpu"), None, ROWS),
    (
        "full",
        lambda x: x.builder.full(x.shape, -2.5, "int32"),
        lambda x: torch.full_like(x, -2.5, dtype=torch.int32),
        ROWS,
    ),
    ("iota", lambda x: x.builder.iota(x.shape, 1), lambda x: torch.arange(3).expand(x.shape), ROWS),
]


@pytest.mark.parametrize("case", STRUCTURED, ids=lambda case: case[0])
def test_structured(case):
    _, ours, theirs, *arrays = case
    assert_close(reference(ours, *arrays), eager(theirs or ours, *arrays))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_constants_survive_text_and_bytecode(dtype):
    values = awkward_values(dtype)
    arrays = [values, values[:0], np.array(values[1]), np.tile(values, (70, 1)).T, np.repeat(values[1], 9)]
    builder = devir.Builder()
    module = builder.finish(*map(builder.constant, arrays))
    for source in (str(module), module.bytecode()):
        for result, array in zip(evaluate(reader.parse(source)), arrays, strict=True):
            assert_same_bits(result, array)


def test_bad_data_is_an_error():
    with pytest.raises(devir.Error, match="integer division by zero"):
        reference(lambda x: x // x, np.arange(2))
    with pytest.raises(devir.Error, match="index out of range"):
        reference(lambda x, i: x[i], ROWS, np.array([-7]))
