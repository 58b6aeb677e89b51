"""Further architectures, small and with random weights, at a size other than the example's."""

import pytest
import torch
import transformers as hf
from torch.export import Dim
from torch.utils import _pytree as pytree

import devir

pytestmark = pytest.mark.models

ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
DECODER = {**ENCODER, "vocab_size": 99, "num_key_value_heads": 2, "use_cache": False}


def text(batch, length):
    return {"input_ids": torch.randint(3, 99, (batch, length))}


def sound(batch, length):
    return {"input_values": torch.randn(batch, length * 50)}


def picture(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 64, 64)}


# Each with its inputs and the dimensions that vary.
ARCHITECTURES = {
    "wav2vec2": (
        hf.Wav2Vec2Config(
            **ENCODER, conv_dim=(16, 16), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=16
        ),
        sound,
        (0, 1),
    ),
    "swin": (
        hf.SwinConfig(image_size=64, embed_dim=16, depths=(2, 1), num_heads=(2, 4), window_size=4),
        picture,
        (0,),
    ),
    "deberta": (
        hf.DebertaV2Config(
            **ENCODER, vocab_size=99, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
        ),
        text,
        (0, 1),
    ),
    "mixtral": (hf.MixtralConfig(**DECODER, num_local_experts=4, sliding_window=6), text, (0, 1)),
    "mamba": (
        hf.MambaConfig(vocab_size=99, hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False),
        lambda batch, _: text(batch, 6),
        (0,),
    ),
}


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    with devir.emulate_cuda():
        yield request.param


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, device):
    torch.manual_seed(0)
    config, inputs, dims = ARCHITECTURES[name]
    model, example = hf.AutoModel.from_config(config).eval(), inputs(2, 12)
    shapes = {key: dict.fromkeys(dims, Dim.DYNAMIC) for key in example}
    program = devir.compile(model, kwargs=example, dynamic_shapes=shapes, device=device)
    for given in (example, inputs(3, 19)):
        with torch.no_grad():
            pairs = zip(pytree.tree_leaves(program(**given)), pytree.tree_leaves(model(**given)), strict=True)
        for got, expected in pairs:
            assert got.shape == expected.shape
            assert (got - expected).norm() <= 1e-4 * expected.norm()
