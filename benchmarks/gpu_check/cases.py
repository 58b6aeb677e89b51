"""The models of the GPU check. Each is seeded, so that a peer gets the same one on another machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Case:
    """The first dimension of each input is a dynamic batch, whose entries do not affect each other."""

    model: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[torch.Tensor, ...]]  # given the batch
    timed_batch: int
    tolerance: float = 1e-5  # of the error's norm, relative to the result's
    is_memory_bound: bool = False
    # With a map, the arguments and results are on the CPU. Without, all is on cuda:0.
    device_map: dict[str, str] | None = None

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model().eval().requires_grad_(False)


class Function(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> object:
        return self.function(x) if y is None else self.function(x, y)


class Linear(nn.Linear):
    """It takes and gives float32, so that NumPy alone can hold its data."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.to(self.weight.dtype)).float()


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.mix(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class MiniLM(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def transformer() -> nn.Module:
    return nn.Sequential(nn.Embedding(100, 64), Block(), Block(), nn.LayerNorm(64))


def mlp() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())))


def floats(*shape: int, count: int = 1) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: tuple(torch.randn(batch, *shape) for _ in range(count))


def tokens(batch: int) -> tuple[torch.Tensor, ...]:
    return (torch.randint(100, (batch, 16)),)


def streaming(function: Callable[..., object], count: int = 1) -> Case:
    return Case(lambda: Function(function), floats(1024, count=count), 1 << 16, is_memory_bound=True)


def product(dtype: torch.dtype, tolerance: float) -> Case:
    return Case(lambda: Linear(256, 256, dtype=dtype), floats(256), 1 << 14, tolerance)


def assorted(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    whole = (x * 8).long()
    return whole % 5, x > 0, x.double().exp(), x.half() * 2, torch.cat([x.mT, x.mT.flip(1)], 2), x.argmax(2)


CASES = {
    "pointwise": streaming(lambda x, y: functional.gelu(x * 0.5 + y, approximate="tanh") * 3, count=2),
    "softmax": streaming(lambda x: x.softmax(1)),
    "layer_norm": streaming(lambda x: functional.layer_norm(x, (1024,))),
    "row_sum": streaming(lambda x: (x * x).sum(1)),
    "column_max": Case(lambda: Function(lambda x: x.amax(1)), floats(33, 70), 1 << 12, is_memory_bound=True),
    "assorted_ops": Case(lambda: Function(assorted), floats(5, 7), 1 << 12),
    "linear_f32": product(torch.float32, 1e-5),
    "linear_f16": product(torch.float16, 2**-10),
    "linear_bf16": product(torch.bfloat16, 2**-7),
    "batched_product": Case(lambda: Function(lambda a, b: a @ b.mT), floats(24, 40, count=2), 1 << 10),
    "graph_replay": Case(mlp, floats(64), 1),
    "cpu_and_gpu": Case(mlp, floats(64), 1, device_map={"": "cuda:0", "2": "cpu", "3": "cpu"}),
    "two_gpus": Case(mlp, floats(64), 1, device_map={"": "cuda:0", "4": "cuda:1", "5": "cuda:1"}),
    "transformer": Case(transformer, tokens, 1, 1e-4),
    "minilm": Case(MiniLM, lambda batch: (tokens(batch)[0] + 2000, torch.ones(batch, 16).long()), 1, 1e-4),
}
# It downloads a model, and makes the bundle large.
OPTIONAL = ("minilm",)
