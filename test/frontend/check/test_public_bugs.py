"""Programs of our own, each with the mistake that a merged pull request on GitHub mended.

Each has the mistake when `mended` is false. Its docstring names the pull request.
"""

import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devir

from support.marked_lines import assert_as_marked


def ones(*shape, device="cuda"):
    return torch.ones(shape, device=device)


def attention_bias_is_no_buffer(mended):
    """torchgeo/torchgeo#3232"""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            if mended:
                self.register_buffer("bias", torch.zeros(3, 3))
            else:
                self.bias = torch.zeros(3, 3)

        def forward(self, x):
            return (x @ x.T + self.bias).softmax(-1)  # error

    Attention().cuda()(ones(3, 2))


def bins_of_a_loss_are_no_buffer(mended):
    """Project-MONAI/MONAI#8872"""

    class Histogram(nn.Module):
        def __init__(self):
            super().__init__()
            centers = torch.linspace(0, 1, 5)[None]
            self.register_buffer("centers", centers) if mended else setattr(self, "centers", centers)

        def forward(self, x):
            return torch.exp(-((x[:, None] - self.centers) ** 2))  # error

    Histogram().cuda()(ones(3))


def cached_mask_stays_behind(mended):
    """unit8co/darts#3053"""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", None) if mended else setattr(self, "mask", None)

        def forward(self, scores):
            if self.mask is None:
                self.mask = torch.ones_like(scores, dtype=torch.bool).triu(1)
            return scores.masked_fill(self.mask, 0)  # error

    decoder = Decoder().cuda()
    decoder(ones(3, 3))
    decoder.cpu()(torch.ones(3, 3))


def causal_mask_has_no_device(mended):
    """mlverse/torch#1473"""
    x = ones(3, 1, 4)
    mask = torch.ones(3, 3, dtype=torch.bool, device=x.device if mended else None).triu(1)
    nn.MultiheadAttention(4, 2).cuda()(x, x, x, attn_mask=mask)  # error


def token_ids_have_no_device(mended):
    """meta-pytorch/torchtune#2276"""
    tokens = ones(4).long()
    special = torch.tensor([1, 2], device=tokens.device if mended else None)
    torch.isin(tokens, special)  # error


def zeros_have_no_device(mended):
    """RaoFoundation/bittensor#1372"""
    weights = ones(2)
    row = torch.zeros(4, device=weights.device if mended else None)
    row[:2] += weights  # error


def result_of_to_is_dropped(mended):
    """daniilidis-group/neural_renderer#52"""
    vertices, up = ones(3), torch.tensor([0.0, 1.0, 0.0])
    moved = up.to(vertices.device)
    torch.linalg.cross(moved if mended else up, vertices)  # error


def network_is_not_moved(mended):
    """pyro-ppl/pyro#538"""
    model = nn.Module()
    if not mended:
        model.cuda()
    model.encoder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if mended:
        model.cuda()
    model.encoder(ones(2)).sum().backward()  # error


def lengths_are_on_the_gpu(mended):
    """facebookresearch/ParlAI#2910"""
    tokens = ones(2, 3)
    lengths = tokens.ne(0).sum(1)
    lengths = lengths.cpu() if mended else lengths
    nn.utils.rnn.pack_padded_sequence(tokens[..., None], lengths, batch_first=True)  # error


def random_state_is_loaded_to_the_gpu(mended):
    """pytorch/ignite#2081"""
    file = io.BytesIO()
    torch.save(torch.get_rng_state(), file)
    state = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
    torch.set_rng_state(state.cpu() if mended else state)  # error


def gpu_index_into_cpu_tensor(mended):
    """soloist97/densecap-pytorch#7"""
    scores = ones(4)
    keep = torch.arange(4, device=scores.device if mended else None)
    keep[scores > 0.5]  # error


def numpy_of_a_gpu_tensor(mended):
    """open-mmlab/mmdetection#4411"""
    boxes = ones(2, 4)
    (boxes.cpu() if mended else boxes).numpy()  # error


def labels_are_on_the_first_gpu(mended):
    """huggingface/transformers#22850"""
    labels = ones(2).long()
    logits = nn.Linear(2, 3).to(1)(ones(2, 2).to(1))
    F.cross_entropy(logits, labels.to(logits.device) if mended else labels)  # error


def mask_is_on_the_first_gpu(mended):
    """unslothai/unsloth#4059"""
    labels, losses = ones(2).long(), ones(2, device=1)
    labels = labels.to(losses.device) if mended else labels
    losses.masked_fill_(labels == -100, 0)  # error


def positions_follow_the_wrong_tensor(mended):
    """huggingface/transformers#39981"""
    pixels, positions = ones(2), ones(4, device=1).long()
    new = torch.arange(2, device=(positions if mended else pixels).device)
    positions[positions.cumsum(0) < 3] = new  # error


def cpu_generator_draws_on_the_gpu(mended):
    """vllm-project/compressed-tensors#507"""
    generator = torch.Generator().manual_seed(0)
    torch.rand(2, 2, generator=generator, device=None if mended else "cuda").cuda()  # error


def gpu_generator_draws_on_the_cpu(mended):
    """torchfont/torchfont#327"""
    generator = torch.Generator("cuda")
    torch.rand((), generator=generator, device=generator.device if mended else None)  # error


PROGRAMS = [each for each in list(globals().values()) if inspect.isfunction(each) and each.__doc__]


@pytest.mark.parametrize("program", PROGRAMS)
def test_caught_and_then_mended(program):
    with devir.checking() as report:
        program(mended=False)
    assert_as_marked(report, program)
    with devir.checking() as report:
        program(mended=True)
    assert not report.errors, report
