"""Random writes through random chains of views, against eager PyTorch."""

import random

import pytest
import torch

import devir


def random_view(x, rng):
    for _ in range(rng.randint(0, 4)):
        dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
        start, size = rng.randrange(x.shape[dim]), x.shape[dim]
        match rng.randrange(7):
            case 0 | 1:
                x = x[(slice(None),) * dim + (slice(start, rng.randint(start + 1, size), rng.randint(1, 2)),)]
            case 2 if x.dim() > 1:
                x = x.select(dim, start)
            case 3:
                x = x.transpose(dim, other)
            case 4:
                x = x.unflatten(dim, (2, -1)) if size % 2 == 0 else x.unsqueeze(dim)
            case 5:
                x = x.flatten(min(dim, other), max(dim, other))  # a copy, for some strides
            case 6 if dim != other:
                x = x.diagonal(0, dim, other)
    return x


def random_writes(seed):
    def model(x, y):
        rng, bases = random.Random(seed), [x, x, y * 2]
        early = [random_view(base, rng) for base in bases]
        for step in range(4):
            view = random_view(rng.choice(bases + early), rng)
            dim = rng.randrange(view.dim())
            index = torch.tensor(rng.sample(range(view.shape[dim]), rng.randint(1, view.shape[dim])))
            new = view.index_select(dim, index.flip(0)) + 100 * step
            match rng.randrange(4):
                case 0:
                    view.neg_()
                case 1:
                    view.index_copy_(dim, index, new)
                case 2:
                    view.index_add_(dim, index, new)
                case 3:
                    view[(slice(None),) * dim + (index - view.shape[dim],)] = new
        return [each + 1 for each in early]

    return model


@pytest.mark.parametrize("seed", range(8))
def test_random_writes(seed):
    model = random_writes(seed)
    ours, theirs = (tuple(torch.arange(144.0).reshape(2, 3, 4, 6)) for _ in range(2))
    with devir.emulate_cuda():
        program = devir.compile(model, ours, device=None if seed % 4 else "cuda")
        torch.testing.assert_close((program(*ours), ours), (model(*theirs), theirs), rtol=0, atol=0)
