"""`x[mask]` compiles where its size does not matter, or follows from its uses."""

import pytest
import torch
from torch.export import Dim

import devir

from support.eager import assert_same, imported

RIGHT = [
    "h[m] *= 2",
    "h[m] += w[0]; h[~m] -= 1",
    "h[h > 0] = h[h > 0].log() * h[h > 0]",
    "h[:, w[0] > 0] /= 4",
    "h[m] = (h[m] @ w).softmax(-1).double().float() + h[m].sum(1, keepdim=True)",
    "h[m] = F.gelu(F.linear(F.layer_norm(h[m], [3]), w))[:, :1]",
    "t = h[m]; t += 1; h = h.index_put([m], t, accumulate=True)",
    "h = h[m].mean(0) + h[h > 0].sum() + (h[m] ** 2).mean()",
    "h = h.long(); h[m] //= 2",
    "h = h.unsqueeze(0); h[m[None]] *= 2",
    "t = h.T; t[t < 0] *= 2",
    "h = h.T[h.T > 0].sum() + h[:, ::2][h[:, ::2] > 0].sum()",
]
REFUSED = [
    "h = h[m]",
    "h[m] = h[m].softmax(0)",
    "h[m] = h[m].cumsum(0)",
    "h[m] = h[m] - h[m].amax(0)",
    "h[m] = h[~m]",
    "h[m] /= h[m].shape[0]",
    "m = m.clone(); t = h[m]; m.copy_(m.flip(0)); h[m] = t",
    "t = h[h > 0]; h.neg_(); h[h > 0] = t",
    "h = h.long(); h[h != 0] //= h[h != 0]",
]


def function(body):
    scope = {"torch": torch, "F": torch.nn.functional}
    exec(f"def f(h, m, w):\n h = h * 1; {body}\n return h", scope)
    return scope["f"]


def arguments(*mask):
    torch.manual_seed(0)
    return torch.randn(len(mask), 3), torch.tensor(mask).bool(), torch.randn(3, 3)


@pytest.mark.parametrize("body", RIGHT)
def test_rows_that_are_computed_by_themselves(body):
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None)
    run = imported(function(body), *arguments(1, 0, 1, 1), dynamic_shapes=shapes)
    for mask in (0, 1, 1, 0, 1), (0, 0):
        assert_same(run(*arguments(*mask)), function(body)(*arguments(*mask)))


@pytest.mark.parametrize("body", REFUSED)
def test_rows_that_depend_on_the_others_are_refused(body):
    with pytest.raises(devir.Error, match="depends on data"):
        imported(function(body), *arguments(1, 0, 1, 0))


def test_a_count_that_follows_from_another_operand_is_checked():
    eager = function("h[m] += w")
    program = devir.compile(eager, arguments(1, 0, 1, 1))
    assert_same(program(*arguments(0, 1, 1, 1)), eager(*arguments(0, 1, 1, 1)))
    with pytest.raises(devir.Error, match="mask chooses another number"):
        program(*arguments(0, 1, 0, 1))
