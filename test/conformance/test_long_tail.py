"""Rules on the values and sizes that OpInfo's samples leave out."""

from math import inf, nan

import pytest
import torch
from torch import linalg, special
from torch.export import Dim
from torch.nn import functional as F

import devir

from support.eager import assert_same, check, imported

POINTS = [0.0, -0.0, 1e-20, 1e-3, 0.3, -0.4, 0.999999, 1, -1, -2, 2.5, -7.25, 24.9, 25.1, 80, -30.5, 1e6, nan]
FUNCTIONS = {
    **{
        name: getattr(special, name)
        for name in ["digamma", "erfinv", "ndtri", "erfcx", "i0", "i0e", "i1", "i1e", "gammaln"]
    },
    **{f"polygamma {n}": lambda x, n=n: torch.polygamma(n, x.where(x != x.floor(), 3)) for n in (1, 2, 5)},
    "logcumsumexp": lambda x: torch.cat([x.new_full([2], -inf), x]).logcumsumexp(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions_in_float64(name):
    check(FUNCTIONS[name], torch.tensor(POINTS, dtype=torch.float64), rtol=1e-8, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nextafter(dtype):
    x = torch.tensor([0.0, -0.0, 1, -1, inf, -inf, nan], dtype=dtype)
    check(lambda x: torch.nextafter(x[:, None], x), x, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resize_at_other_sizes(mode):
    def model(x):
        return F.interpolate(x, (4, 9), mode=mode, antialias=True)

    torch.manual_seed(0)
    run = imported(model, torch.randn(1, 2, 8, 8), dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    for x in (torch.randn(1, 2, 19, 5), torch.randn(1, 2, 4, 31)):
        assert_same(run(x), model(x))


@pytest.mark.parametrize(("function", "message"), [(linalg.inv, "singular"), (linalg.cholesky, "definite")])
def test_a_bad_matrix_is_an_error(function, message):
    good = torch.tensor([[1.0, 2.0], [2.0, 5.0]])
    program = devir.compile(lambda a: function(a), (good,))
    assert_same(program(good), function(good))
    with pytest.raises(devir.Error, match=rf"test_long_tail\.py:\d+.*{message}"):
        program(torch.ones(2, 2))


def test_experts_with_any_routing():
    torch.manual_seed(0)
    x, weights = torch.randn(7, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()

    def model(x, ends):
        return torch._grouped_mm(x, weights, ends)

    run = imported(model, x, torch.tensor([1, 2, 7]).int(), dynamic_shapes=({0: Dim("rows")}, None))
    for ends in ([0, 0, 7], [1, 2, 7], [4, 4, 7], [0, 1, 1]):
        inputs = x[: ends[-1]], torch.tensor(ends).int()
        assert_same(run(*inputs), model(*inputs))


def test_a_float64_series_narrows_to_float16():
    x = torch.linspace(-3, 3, 20).half()
    assert_same(devir.compile(special.i1e, (x,))(x), special.i1e(x))


def test_a_large_matrix_is_refused():
    with pytest.raises(devir.Error, match=r"linalg_inv is supported only .* at most 32"):
        devir.compile(linalg.inv, (torch.eye(33),))


def test_bad_offsets_of_bags_are_an_error():
    inputs = torch.tensor([0, 2, 1]), torch.eye(3)
    program = devir.compile(lambda *given: F.embedding_bag(*given), (*inputs, torch.tensor([0, 0, 2])))
    for offsets in ([1, 1, 2], [0, 2, 1], [0, 1, 4]):
        with pytest.raises(devir.Error, match="offsets must rise"):
            program(*inputs, torch.tensor(offsets))
