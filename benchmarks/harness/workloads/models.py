"""The workloads as PyTorch modules. All but a language model take tensors by position and return one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def build(name: str, *arguments: Any) -> nn.Module:
    torch.manual_seed(0)
    return globals()[name](*arguments).eval().requires_grad_(False)


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class FirstOutput(nn.Module):
    """A Hugging Face model, called with `names` and reduced to its hidden states or logits."""

    def __init__(self, model: nn.Module, *names: str, **options: Any) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def affine() -> nn.Module:
    return Function(lambda x: x * 2 + 1)


def chain() -> nn.Module:
    return Function(lambda x, y: nn.functional.gelu(x * 0.5 + y, approximate="tanh") * 3)


def softmax() -> nn.Module:
    return nn.Softmax(-1)


def layer_norm(width: int) -> nn.Module:
    norm = nn.LayerNorm(width)
    # Ones and zeros could be folded away.
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def linear(width: int) -> nn.Module:
    return nn.Linear(width, width)


def encoder(name: str) -> nn.Module:
    return FirstOutput(_pretrained("AutoModel", name, add_pooling_layer=False), "input_ids", "attention_mask")


def deep_encoder(layers: int) -> nn.Module:
    """MiniLM's layers, with random weights and a small vocabulary so that the layers dominate."""
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "vocab_size": 128}
    config = transformers.BertConfig(num_hidden_layers=layers, **sizes)
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False), "input_ids", "attention_mask")


def causal(name: str) -> nn.Module:
    return FirstOutput(language_model(name), "input_ids", "attention_mask", use_cache=False)


def classifier(name: str) -> nn.Module:
    return FirstOutput(_pretrained("AutoModelForImageClassification", name), "pixel_values")


def mobilenet() -> nn.Module:
    """With random weights. Its norms measure one batch, or the activations would vanish."""
    import transformers

    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return FirstOutput(model, "pixel_values")


def language_model(name: str) -> nn.Module:
    return _pretrained("AutoModelForCausalLM", name)


def random_llama(layers: int) -> nn.Module:
    """With 16 layers, it has 1.2 billion parameters."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config)


def _pretrained(loader: str, name: str, **options: Any) -> nn.Module:
    import transformers

    load = getattr(transformers, loader).from_pretrained
    try:
        model = load(name, dtype=torch.float32, local_files_only=True, **options)
    except OSError:
        model = load(name, dtype=torch.float32, **options)
    # Weights mapped from the file may be misaligned, which slows the engines that use them in place.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model
