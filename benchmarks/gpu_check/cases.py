"""The models of the GPU check. Each is built from a seed, so nothing is stored or downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
VOCABULARY = 100  # of the inputs; the models' own may be larger

Inputs = Callable[[int], tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Case:
    """The first dimension of each input is dynamic. Inputs and results are of dtypes that NumPy has."""

    model: Callable[[], nn.Module]
    inputs: Inputs  # given that dimension
    timed: tuple[int, ...]  # the values of it that are timed
    dtype: torch.dtype = torch.float32  # of the weights
    tolerance: float = 1e-5  # of the error's norm, relative to the result's, unless eager is no better
    is_memory_bound: bool = False
    has_target: bool = False
    # With a map, the arguments and results are on the CPU. Without, all is on cuda:0.
    device_map: dict[str, str] | None = None

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model().to(self.dtype).eval().requires_grad_(False)


class Function(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> object:
        return self.function(x) if y is None else self.function(x, y)


class InFloat32(nn.Module):
    """Takes and gives float32, whatever its weights are. It keeps a Hugging Face model's first output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
        x = x.to(next(self.parameters()).dtype) if x.is_floating_point() else x
        result = self.model(x) if y is None else self.model(x, y)
        return (result if torch.is_tensor(result) else result[0]).float()


def from_config(name: str, **sizes: object) -> nn.Module:
    import transformers

    cls = getattr(transformers, name)
    return cls(cls.config_class(**sizes))


def encoder(name: str, layers: int, width: int, heads: int = 12, **sizes: object) -> nn.Module:
    sizes |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return InFloat32(from_config(name, num_attention_heads=heads, **sizes))


def resnet(**sizes: object) -> nn.Module:
    """Its norms measure one batch, since the activations of random weights would otherwise explode."""
    model = from_config("ResNetForImageClassification", num_labels=1000, **sizes)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 64, 64))
    return InFloat32(model)


def decoder(layers: int, width: int, heads: int, vocabulary: int, capacity: int) -> nn.Module:
    """A Llama in the proportions of SmolLM2, with its cache as state."""
    from llama_step import Step

    model = from_config(
        "LlamaForCausalLM",
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    model.set_attn_implementation("with_cache")
    return InFloat32(Step(model, capacity))


def mlp() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())))


def floats(*shape: int, count: int = 1) -> Inputs:
    return lambda batch: tuple(torch.randn(batch, *shape) for _ in range(count))


def sentences(length: int) -> Inputs:
    return lambda batch: (torch.randint(VOCABULARY, (batch, length)), torch.ones(batch, length).long())


def last_tokens(capacity: int) -> Inputs:
    """They end the cache, so that attention reads all of it."""
    return lambda count: (torch.randint(VOCABULARY, (count,)), torch.arange(capacity - count, capacity))


def streaming(function: Callable[..., object], count: int = 1) -> Case:
    return Case(lambda: Function(function), floats(1024, count=count), (1 << 16,), is_memory_bound=True)


def product(dtype: torch.dtype) -> Case:
    return Case(lambda: InFloat32(nn.Linear(256, 256)), floats(256), (1 << 14,), dtype)


def whole(model: Callable[[], nn.Module], inputs: Inputs, *timed: int) -> Case:
    return Case(model, inputs, timed, torch.bfloat16, has_target=True)


def assorted(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    whole = (x * 8).long()
    return whole % 5, x > 0, x.double().exp(), x.half() * 2, torch.cat([x.mT, x.mT.flip(1)], 2), x.argmax(2)


PARTS = {
    "pointwise": streaming(lambda x, y: functional.gelu(x * 0.5 + y, approximate="tanh") * 3, count=2),
    "softmax": streaming(lambda x: x.softmax(1)),
    "layer_norm": streaming(lambda x: functional.layer_norm(x, (1024,))),
    "row_sum": streaming(lambda x: (x * x).sum(1)),
    "column_max": Case(
        lambda: Function(lambda x: x.amax(1)), floats(33, 70), (1 << 12,), is_memory_bound=True
    ),
    "assorted_ops": Case(lambda: Function(assorted), floats(5, 7), (1 << 12,)),
    "linear_f32": product(torch.float32),
    "linear_f16": product(torch.float16),
    "linear_bf16": product(torch.bfloat16),
    "batched_product": Case(lambda: Function(lambda a, b: a @ b.mT), floats(24, 40, count=2), (1 << 10,)),
    "graph_replay": Case(mlp, floats(64), (1,)),
    "from_the_cpu": Case(mlp, floats(64), (1,), device_map={"": "cuda:0"}),
    "cpu_and_gpu": Case(mlp, floats(64), (1,), device_map={"": "cuda:0", "2": "cpu", "3": "cpu"}),
    "two_gpus": Case(mlp, floats(64), (1,), device_map={"": "cuda:0", "4": "cuda:1", "5": "cuda:1"}),
}

MODELS = {
    "minilm": whole(lambda: encoder("BertModel", 6, 384), sentences(128), 1, 64),
    "bert_base": whole(lambda: encoder("BertModel", 12, 768), sentences(128), 1, 64),
    "vit_base": whole(lambda: encoder("ViTModel", 12, 768), floats(3, 224, 224), 1, 64),
    "resnet_50": whole(resnet, floats(3, 224, 224), 1, 64),
    "prompt": whole(lambda: decoder(30, 576, 9, 49152, 1024), last_tokens(1024), 1024),
    "decoding_step": whole(lambda: decoder(30, 576, 9, 49152, 1024), last_tokens(1024), 1),
}

# The same architectures at sizes that the emulator can run.
SMALL_MODELS = {
    "bert": whole(lambda: encoder("BertModel", 1, 32, 2, vocab_size=VOCABULARY), sentences(9), 1, 8),
    "vit": whole(lambda: encoder("ViTModel", 1, 32, 2, image_size=32), floats(3, 32, 32), 1, 8),
    "resnet": whole(
        lambda: resnet(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), floats(3, 32, 32), 1, 8
    ),
    "decoder": whole(lambda: decoder(2, 48, 3, VOCABULARY, 16), last_tokens(16), 1, 16),
}
