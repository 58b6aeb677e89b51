"""Sizes that come from floats, and sizes that export's own guards would turn away."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import devir
from devir.frontend.torch_internals import CLAMPS_SYMBOLICALLY

from support.eager import assert_same, imported


def in_blocks(x):
    padded = torch.cat([x, x.new_ones(-x.shape[0] % 8, 3)])
    blocks = padded.view(-1, 8, 3)
    return (blocks - blocks.mean(1, keepdim=True)).flatten(0, 1)[: x.shape[0]], padded.sum(0)


def scaled(factor, mode, **options):
    return lambda x: F.interpolate(x.T[None], scale_factor=factor, mode=mode, **options)


@pytest.mark.parametrize("dim", [Dim.DYNAMIC, Dim("n", min=2, max=100)], ids=["dynamic", "named"])
@pytest.mark.parametrize(
    "model",
    [
        in_blocks,
        lambda x: [part * 2 for part in (*x.tensor_split(2), *torch.tensor_split(x.T, 3, dim=-1))],
        lambda x: (x @ x.T).fill_diagonal_(0),
        lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).unflatten(0, (-1, 4)).softmax(1),
        lambda x: (
            (x[1:] - x[:-1]).T.reshape(-1),
            x[::2].contiguous() @ torch.ones(3, 3),
            x[: x.shape[0] // 2],
        ),
        pytest.param(
            lambda x: (x[:8] * 2, x[-4:].sum(0), x[5:] + 1),
            marks=pytest.mark.skipif(not CLAMPS_SYMBOLICALLY, reason="this PyTorch cannot trace it"),
        ),
        lambda x: (x[: int(x.shape[0] * 0.7)] / float(x.shape[0]), x[: len("ab")] + int("11", 2)),
        lambda x: F.interpolate(x[None, None], [max(int(size / 1.5), 1) for size in x.shape]),
        scaled(0.7, "linear"),
        scaled(1.1, "nearest"),
        scaled(2 / 3, "linear", recompute_scale_factor=True),
        lambda x: [x.new_ones(f(x.shape[0] * 0.7)) for f in (math.floor, math.ceil, round, math.trunc)],
        lambda x: x[: math.floor(x.shape[0] / 1.3 - 0.5)] + torch.sym_int(x.shape[0] ** 0.5),
    ],
)
def test_any_size(model, dim):
    run = imported(model, torch.randn(21, 3), dynamic_shapes=({0: dim},))
    for size in (2, 3, 5, 8, 9, 16, 21, 49, 90):
        x = torch.randn(size, 3)
        assert_same(run(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_float_size_through_the_whole_compiler():
    def model(x):
        return F.interpolate(x, scale_factor=(0.7, 1 / 3), mode="bicubic") if x.shape[2] * 0.3 > 1 else x

    program = devir.compile(model, (torch.randn(1, 2, 12, 15),), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    x = torch.randn(1, 2, 90, 5)
    torch.testing.assert_close(program(x), model(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(devir.Error, match="traced for sizes with"):
        program(x[:, :, :3])


def test_the_models_own_branch_on_a_small_size_is_checked():
    def model(x):
        rest = x[3:] * 2
        return rest if rest.shape[0] != 1 else -rest

    with pytest.raises(devir.Error, match="traced for sizes with"):
        imported(model, torch.randn(9), dynamic_shapes=({0: Dim.DYNAMIC},))(torch.randn(4))


def test_bicubic_resizing_to_one_column():
    def model(x, like):
        return F.interpolate(x, like.shape, mode="bicubic", align_corners=True)

    x = torch.randn(1, 2, 4, 4)
    run = imported(model, x, torch.empty(8, 8), dynamic_shapes=(None, {1: Dim("w", min=1)}))
    assert_same(run(x, torch.empty(8, 1)), model(x, torch.empty(8, 1)))


def test_the_side_of_a_square():
    def model(x):
        side = int(math.sqrt(x.shape[0]))
        return x.view(side, side, -1).sum(0)

    code = model.__code__
    run = imported(model, torch.randn(16, 3), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (torch.randn(size * size, 3) for size in (3, 7, 30)):
        assert_same(run(x), model(x))
    assert model.__code__ is code and "<int>" not in globals()
