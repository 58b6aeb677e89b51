"""What is timed. Inputs are seeded NumPy arrays, so an engine with an exported file needs no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.workloads import quality
from harness.workloads.quality import Arrays, Task

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What is timed of a language model: the length of a prompt, and how many tokens follow it.
GENERATIONS = {"generation": (1, 64), "prompt of 128": (128, 1), "prompt of 1,024": (1024, 1)}
MAX_LENGTH = 2048
PRECISIONS = ("float32", "bf16", "int8", "int4")


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    # "small", "model" or "generation"
    kind: str
    # The name of a function in models.py, and its arguments.
    recipe: tuple[Any, ...]
    make_inputs: Callable[[], Arrays]
    # The dimensions of every input that a program with symbolic sizes leaves open.
    varying: tuple[int, ...] = ()
    task: Task | None = None
    is_transformer: bool = False
    precisions: tuple[str, ...] = PRECISIONS

    def inputs(self) -> Arrays:
        return [_aligned(array) for array in self.make_inputs()]

    def model(self) -> Any:
        from harness.workloads import models

        return models.build(*self.recipe)

    def examples(self) -> tuple[Any, ...]:
        import torch

        return tuple(map(torch.from_numpy, self.inputs()))


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as PyTorch's tensors do. NumPy leaves that to chance."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _floats(*shape: int, count: int = 1) -> Callable[[], Arrays]:
    return lambda: list(np.random.default_rng(math.prod(shape)).standard_normal((count, *shape), np.float32))


def _tokens(length: int) -> Callable[[], Arrays]:
    shape = (1, length)
    return lambda: [np.random.default_rng(length).integers(1000, 20000, shape), np.ones(shape, np.int64)]


_IMAGE = _floats(1, 3, 224, 224)
_ALL = (
    Workload("call", "`x*2+1`, 16 elements", "small", ("affine",), _floats(16)),
    Workload("chain", "`gelu_tanh(x*0.5+y)*3`, 2^22 elements", "small", ("chain",), _floats(2**22, count=2)),
    Workload("softmax", "softmax, 2048x1024", "small", ("softmax",), _floats(2048, 1024)),
    Workload("layer-norm", "layer norm, 2048x1024", "small", ("layer_norm", 1024), _floats(2048, 1024)),
    *(
        Workload(f"mlp-{n}", f"MLP 784-512-512-10, batch {n}", "small", ("mlp",), _floats(n, 784), (0,))
        for n in (1, 64)
    ),
    Workload("linear", "linear, 512x1024x1024", "small", ("linear", 1024), _floats(512, 1024)),
    *(
        Workload(
            f"minilm-{n}",
            f"MiniLM, {n} tokens",
            "model",
            ("encoder", MINILM),
            _tokens(n),
            (1,),
            quality.embeddings(MINILM, n),
            is_transformer=True,
        )
        for n in (16, 37, 128)
    ),
    Workload(
        "distilgpt2",
        "distilgpt2, 64 tokens",
        "model",
        ("causal", DISTILGPT2),
        _tokens(64),
        (1,),
        quality.next_tokens(DISTILGPT2, 64, 8),
        is_transformer=True,
    ),
    Workload("resnet-50", "ResNet-50", "model", ("classifier", RESNET), _IMAGE, task=quality.classes(RESNET)),
    Workload("mobilenet", "MobileNetV2", "model", ("mobilenet",), _IMAGE),
    Workload(
        "vit-base",
        "ViT-base",
        "model",
        ("classifier", VIT),
        _IMAGE,
        task=quality.classes(VIT),
        is_transformer=True,
    ),
    Workload(
        "smollm2",
        "SmolLM2-135M",
        "generation",
        ("language_model", SMOLLM2),
        lambda: _tokens(16)()[:1],
        task=quality.next_tokens(SMOLLM2, 128, 4),
    ),
    Workload(
        "llama-1b",
        "Llama, 1.2B, random weights",
        "generation",
        ("random_llama", 16),
        lambda: _tokens(16)()[:1],
        precisions=("int8", "int4"),  # Each engine keeps its weights in memory for the whole race.
    ),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
