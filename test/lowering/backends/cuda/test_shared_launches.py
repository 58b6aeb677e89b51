"""Kernels that read one result share a launch, and so do a few updates of a state."""

import pytest
import torch
from torch import nn

import devir

from support.cuda_cases import build
from support.products import check, launches


@pytest.fixture(autouse=True, scope="module")
def emulated():
    with devir.emulate_cuda():
        yield


def test_siblings_share_a_launch_and_their_reader_does_not():
    def siblings(x):
        total = x.scan(1)
        first, second = total[:, :5].exp(), total[1:].T * 3
        return first, second, second.flip(0) + total[1:].T

    module = build(siblings, ("m", 300))
    program = devir.compile(module)
    for rows in (1, 9):
        check(program, module, [(rows, 300)], "float32")
    assert launches(program) == 3


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(3, 400, 5))
        self.register_buffer("values", torch.zeros(3, 400, 2))

    def forward(self, x, slots):
        x = x.cumsum(2)
        before = self.keys[:, :1] + x[:, :1, :5]
        self.keys.index_copy_(1, slots, x[..., :5] * 2)
        self.values.index_copy_(1, slots, x[..., 5:])
        return before, self.keys.amax(0), self.values.amax(0)


def test_a_few_updates_take_one_launch_and_the_last_one_wins():
    torch.manual_seed(0)
    model, count = Cache(), torch.export.Dim("count", min=1, max=400)
    example = torch.ones(3, 2, 7), torch.arange(2)
    program = devir.compile(model, example, dynamic_shapes=({1: count}, {0: count}), device="cuda:0")
    for slots in (torch.tensor([0]), torch.tensor([7, 0, 7]), torch.randint(50, (300,))):
        x = torch.randn(3, len(slots), 7)
        with pytest.raises(devir.Error, match="out of range"):
            program(x, slots.index_fill(0, torch.tensor([0]), 400))
        torch.testing.assert_close(program(x, slots), model(x, slots))
    assert sum("scatter" in each.kernel for each in program.profile(*example).kernels) == 1
