"""Whole models with random weights, at another size than the example's."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import devir

from support.eager import assert_same, check

BATCH = Dim("batch")


def test_a_decoder_through_the_whole_compiler():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (3, 7))
    program = devir.compile(model, (ids[:2, :4].clone(),), dynamic_shapes=({0: BATCH, 1: Dim("length")},))
    assert_same(program(input_ids=ids), model(ids))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, side, stride):
        super().__init__()
        wide = 3 * inputs
        self.spread = nn.Sequential(
            *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(inplace=True)),
            nn.Conv2d(wide, wide, side, stride, side // 2, groups=wide, bias=False),
            *(nn.BatchNorm2d(wide), nn.Hardswish(inplace=True)),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide, 1), nn.Hardsigmoid())
        self.project = nn.Sequential(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        wide = self.spread(x)
        y = self.project(wide * self.gate(wide))
        return x + y if self.is_residual else y


def mobilenet():
    return nn.Sequential(
        *(
            nn.Conv2d(3, 6, 3, 2, 1),
            nn.Hardswish(),
            InvertedResidual(6, 6, 3, 1),
            InvertedResidual(6, 8, 5, 2),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(inplace=True), nn.Linear(8, 5)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = self.block(3, 4), self.block(4, 8), self.block(8, 8)
        self.up, self.merge, self.head = (
            nn.ConvTranspose2d(8, 4, 4, 2, 1),
            self.block(16, 8),
            nn.Conv2d(8, 1, 1),
        )

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([top, self.up(self.merge(torch.cat([middle, bottom], 1)))], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 5)

    def forward(self, x):
        states, last = self.lstm(x)
        return self.head(states).log_softmax(-1), last


HEIGHT, WIDTH = (Dim(name, min=3, max=64) for name in ("height", "width"))
# Each with its dynamic sizes, and the shapes of the example and of another input.
MODELS = {
    "mobilenet": (mobilenet, {0: BATCH, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, (2, 3, 16, 20), (3, 3, 23, 13)),
    "unet": (UNet, {0: BATCH, 2: 4 * HEIGHT, 3: 4 * WIDTH}, (2, 3, 12, 16), (1, 3, 20, 12)),
    "lstm": (Tagger, {0: BATCH}, (2, 3, 3), (5, 3, 3)),
}


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_two_sizes_from_one_compile(name, device):
    torch.manual_seed(0)
    make, dims, *shapes = MODELS[name]
    model, inputs = make(), [torch.randn(shape) for shape in shapes]
    model(inputs[0] * 3 + 1)  # so that the running statistics are not 0 and 1
    with devir.emulate_cuda(), torch.no_grad():
        program = devir.compile(model.eval(), inputs[:1], dynamic_shapes=[dims], device=device)
        for x in inputs:
            assert_same(program(x), model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_is_as_accurate_as_eagers(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes))
    ids = torch.randint(50, (4, 24))
    with devir.emulate_cuda(), torch.no_grad():
        exact = model.eval().bfloat16().float()(ids).last_hidden_state
        eagers = model.bfloat16()(ids).last_hidden_state
        ours = devir.compile(model, (ids,), device=device)(ids).last_hidden_state
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).norm() <= (eagers - exact).norm()


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers():
    torch.manual_seed(0)
    check(nn.LSTM(3, 4, bidirectional=True).eval(), torch.randn(3, 2, 3))
    check(nn.GRU(3, 4, batch_first=True).eval(), torch.randn(2, 3, 3))
