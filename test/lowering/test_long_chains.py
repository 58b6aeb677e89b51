"""Programs whose sizes and indices would outgrow the compiler, or 64 bits, if they were written out."""

import numpy as np
import pytest

import devir

from support.programs import run


def repeated(step, count, x):
    for _ in range(count):
        x = step(x)
    return x


def check(function, shape, *lengths, device="cpu"):
    builder = devir.Builder()
    with devir.emulate_cuda(count=1):
        module = builder.finish(function(builder.input("x", shape, "float32", device), builder.concat))
        program = devir.compile(module)
        for length in lengths or [None]:
            given = [length if size == "n" else size for size in shape]
            x = np.random.default_rng(0).integers(0, 9, given).astype(np.float32)
            (found,) = run(program, x)
            np.testing.assert_array_equal(devir.tensor(found).to("cpu").numpy(), function(x, np.concatenate))


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.T.reshape(6, 35),
        lambda x: x.T.reshape(6, 35) + 1,
    ],
)
@pytest.mark.parametrize("last", [lambda x: x, lambda x: x @ x.T])
def test_shuffles(step, last, device):
    check(lambda x, _: last(repeated(step, 20, x)), (6, 35), device=device)


def test_shuffles_of_a_large_tensor():
    check(lambda x, _: repeated(lambda x: x.T.reshape(1000, 1003), 5, x), (1000, 1003))


@pytest.mark.parametrize("step", [lambda x: x[1:], lambda x: x[:-1], lambda x: x[1:-1]])
def test_slices_of_a_symbolic_size(step):
    check(lambda x, _: repeated(step, 30, x), ("n",), 0, 7, 100)


def test_differences():
    check(lambda x, _: repeated(lambda x: x[1:] - x[:-1], 12, x), ("n",), 0, 7, 50)


def test_rotations():
    check(lambda x, concat: repeated(lambda x: concat([x[1:], x[:1]]), 10, x), ("n",), 0, 1, 7)


def test_a_size_that_keeps_doubling_in_length_is_refused():
    with pytest.raises(devir.Error, match="give the symbolic sizes a min"):
        check(lambda x, concat: repeated(lambda x: concat([x[1:], x[:1]]), 100, x), ("n",))


def test_a_size_that_sums_hundreds_of_others():
    builder = devir.Builder()
    total = sum(builder.input(f"x{at}", (f"n{at}",)).shape[0] for at in range(400))
    program = devir.compile(builder.finish(builder.arange(total)))
    np.testing.assert_array_equal(program(*[np.ones(2, np.float32)] * 400), np.arange(800))
