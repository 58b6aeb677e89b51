"""What folding keeps in memory."""

import tracemalloc

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.normalize.simplify import Simplify


def folded(build, weight):
    """The weights that are left, once the result is found to be the same."""
    b = devir.Builder()
    module = b.finish(build(b, b.constant(weight, name="w")))
    expected = reference.evaluate(module)
    run_passes(module, [Simplify()])
    np.testing.assert_array_equal(reference.evaluate(module), expected)
    return list(module.weights.values())


@pytest.mark.parametrize("side", [16, 600])
@pytest.mark.parametrize(
    "build",
    [
        lambda b, w: w.cast("float32") * 0.5,
        lambda b, w: w.T * b.constant(np.float32([0.5])),
        lambda b, w: (w.cast("float32").T * 0.5).cast("float16"),
        lambda b, w: w.broadcast(2, *w.shape).cast("int16"),
        lambda b, w: b.constant(np.float32([0.5, 2]))[w],
    ],
)
def test_a_weight_is_never_widened(build, side):
    weight = np.tri(side, dtype=np.int8)
    assert [each.nbytes for each in folded(build, weight)] == [weight.nbytes]


def test_a_weight_that_is_narrowed_again_is_folded():
    (left,) = folded(
        lambda b, w: (w.cast("float32") * 3 + 1).cast("float16"), np.ones((600, 600), np.float16)
    )
    assert (left.dtype, left[0, 0]) == (np.float16, 4)


def test_a_vector_is_widened():
    (left,) = folded(lambda b, w: w.cast("float32").rsqrt(), np.ones((1, 600), np.float16))
    assert left.dtype == np.float32


def test_the_steps_of_a_chain_do_not_add_up():
    b, weight = devir.Builder(), np.ones((512, 512), np.float32)
    x = b.constant(weight, name="w")
    for _ in range(20):
        x = x + x
    module = b.finish(x)
    tracemalloc.start()
    run_passes(module, [Simplify()])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * weight.nbytes
    assert reference.evaluate(module)[0][0, 0] == 2**20


def test_a_reshape_copies_nothing():
    weight = np.arange(600, dtype=np.float32).reshape(20, 30)
    (left,) = folded(lambda b, w: w.T.reshape(6, 100), weight)
    assert left.strides == weight.T.strides
