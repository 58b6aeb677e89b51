import inspect
import itertools
import re

import numpy as np
import pytest

import devir
from devir.dialect.diagnostics import position_of
from devir.dialect.reference import evaluate

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_ops_record_the_line_that_made_them():
    builder = devir.Builder()
    x = builder.input("x", (4,))
    y, line = x.tanh(), inspect.currentframe().f_lineno
    module = builder.finish(y)
    position = position_of(module.entry().entry_block.operations[0].location)
    assert (position.file, position.line) == (__file__, line)


def test_devices_are_open_unless_stated():
    builder = devir.Builder()
    x = builder.input("x", (4,), device="cuda:1")
    with builder.on("cuda"):
        inside = x + x
    assert [str(value.device) for value in (x, inside, -inside, inside.to("cpu"))] == [
        "cuda:1",
        "cuda",
        "None",
        "cpu",
    ]


def test_scalars_promote_as_in_pytorch():
    builder = devir.Builder()
    half, small = builder.input("half", (), "float16"), builder.input("small", (2,), "int8")
    results = [half * 2.5, 1 - small, small * 2.5, small / 2, small > 0.5, half + builder.scalar_input("s")]
    assert [str(value.dtype) for value in results] == [
        "float16",
        "int8",
        "float32",
        "float32",
        "bool",
        "float16",
    ]
    builder.finish(*results).verify()


BOUNDS = [None, -9, -3, -1, 0, 1, 3, 9]
KEYS = [
    *((..., slice(*bounds)) for bounds in itertools.product(BOUNDS, BOUNDS, [None, 3, -1, -2])),
    *(
        (),
        1,
        -1,
        np.int64(1),
        (1, -2, 3),
        (None, ..., None),
        (0, None, slice(1, None)),
        (..., 0),
        (0, ..., -1),
    ),
]


@pytest.mark.parametrize("shape", [X.shape, ("a", "b", "c")], ids=["static", "symbolic"])
def test_basic_indexing_is_numpys(shape):
    builder = devir.Builder()
    x = builder.input("x", shape)
    for key, result in zip(KEYS, evaluate(builder.finish(*(x[key] for key in KEYS)), X), strict=True):
        np.testing.assert_array_equal(result, X[key], str(key), strict=True)


@pytest.mark.parametrize(
    "index",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i, i[0]],
        lambda x, i: x[0, i],
        lambda x, i: x[..., i, None],
        lambda x, i: x[0, :, i],  # an integer beside a tensor counts as one, so these dimensions go first
        lambda x, i: x[i, :, i],
        lambda x, i: x[:, i, None, i],
        lambda x, i: x[i, 1, i],
        lambda x, i: x[:, [2, 0]],
        lambda x, i: x[np.array([1, 1, 0])],
    ],
)
def test_indexing_with_tensors_is_numpys(index):
    indices = np.array([[1, -1], [0, -2]])
    builder = devir.Builder()
    module = builder.finish(index(builder.input("x", X.shape), builder.input("i", indices.shape, "int64")))
    np.testing.assert_array_equal(*evaluate(module, X, indices), index(X, indices), strict=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: x + x.T, "cannot broadcast [2, 3] with [3, 2]"),
        (lambda b, x: x @ x, "the inner sizes must agree"),
        (lambda b, x: x @ 2, "is not a tensor of this builder"),
        (lambda b, x: x.sum(2), "dimension 2 is out of range"),
        (lambda b, x: x.reshape(4, -1), "cannot reshape"),
        (lambda b, x: x.unsqueeze(5), "dimension 5 is out of range"),
        (lambda b, x: x[2], "needs 3 elements in dimension 0"),
        (lambda b, x: x[-3], "the start must be at least 0"),
        (lambda b, x: x[0, 0, 0], "3 indices"),
        (lambda b, x: x[..., 0, ...], "one ..."),
        (lambda b, x: x[::0], "step"),
        (lambda b, x: x[0.5:], "is not an index"),
        (lambda b, x: x[True], "is not an index"),
        (lambda b, x: x[x > 0], "needs integer indices"),
        (lambda b, x: bool(x), "choose with `where`"),
        (lambda b, x: x + X, "a ndarray is not a value"),
        (lambda b, x: x + 2**63, "does not fit in int64"),
        (lambda b, x: x + devir.Builder().input("y", ()), "another builder"),
        (lambda b, x: b.input("x", ()), "already an input named 'x'"),
        (lambda b, x: b.input("y", (-1,)), "-1 is not a size"),
        (lambda b, x: b.input("y", (1,) * 65), "cannot have 65 dimensions"),
        (lambda b, x: b.input("y", (2**70,)), "too large"),
        (lambda b, x: b.size("2n"), "cannot name a size"),
        (lambda b, x: b.full(("n",), 0), "size n has no value"),
        (lambda b, x: b.finish([x]), "each result must be a value of this builder"),
    ],
)
def test_mistakes_point_at_their_line(mistake, message):
    builder = devir.Builder()
    with pytest.raises(devir.Error, match=re.escape(message)) as caught:
        mistake(builder, builder.input("x", (2, 3)))
    assert str(caught.value).startswith(f"{__file__}:{mistake.__code__.co_firstlineno}:")


def test_a_pad_of_negative_zero_keeps_its_sign():
    b = devir.Builder()
    x = b.input("x", (1,))
    padded = evaluate(b.finish(x.pad(0, 1, 0, -0.0), x.pad(0, 1, 0, False)), np.ones(1, np.float32))
    assert [np.signbit(each[0]) for each in padded] == [True, False]


def test_bitcast_takes_a_dtype():
    b = devir.Builder()
    module = b.finish(b.input("x", (1,)).bitcast("int32"))
    assert evaluate(module, np.ones(1, np.float32))[0] == 0x3F800000
