"""Whole models with random weights, at another size than the example's."""

import pytest
import torch
import transformers
from frontend.eager import assert_same, check, imported
from torch import nn
from torch.export import Dim

import devir

BATCH = Dim("batch")


def test_a_decoder_through_the_whole_compiler():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (3, 7))
    program = devir.compile(model, (ids[:2, :4].clone(),), dynamic_shapes=({0: BATCH, 1: Dim("length")},))
    assert_same(program(input_ids=ids), model(ids))


def test_a_convolutional_network():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU6(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Hardswish(inplace=True), nn.Dropout(inplace=True)),
        *(nn.ConvTranspose2d(4, 2, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, 3)),
    ).eval()
    images = torch.randn(3, 3, 12, 12)
    assert_same(imported(model, images[:2], dynamic_shapes=({0: BATCH},))(images), model(images))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers():
    torch.manual_seed(0)
    check(nn.LSTM(3, 4, bidirectional=True).eval(), torch.randn(3, 2, 3))
    check(nn.GRU(3, 4, batch_first=True).eval(), torch.randn(2, 3, 3))
