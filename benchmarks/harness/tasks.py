"""The functions that run in a worker."""

from __future__ import annotations

import gc
import math
import time
from typing import Any

import numpy as np

from harness import engines
from harness.engines import Engine
from harness.engines.base import Call
from harness.saved import first_output, memory
from harness.timing import Turn, time_calls
from harness.workloads import GENERATIONS, Arrays

# What the functions below work on.
_engine: Engine
_call: Call | None
_random = np.random.default_rng(0)


def choose(engine: str, name: str, threads: int) -> None:
    global _engine, _call
    _engine, _call = engines.create(engine, name, threads), None
    gc.collect()


def prepare() -> np.ndarray:
    """Make the call that `turn` times, and return its first output."""
    global _call
    with _engine.mode():
        _call = _engine.bind(_engine.workload.inputs())
        return first_output(_call())


def turn(seconds: float) -> Turn:
    with _engine.mode():
        return time_calls(_call, seconds)


def file() -> str:
    return str(_engine.file())


def drop_model() -> None:
    """An engine that has its file needs no PyTorch model, and a large one would fill the memory."""
    vars(_engine).pop("model", None)
    gc.collect()


def samples() -> list[Arrays]:
    return _engine.workload.task.samples()


def answers(samples: list[Arrays]) -> np.ndarray:
    with _engine.mode():
        if _engine.workload.kind == "generation":
            return np.stack([_engine.logits(tokens[0]) for tokens, _ in samples])
        # An engine may use one array for the outputs of every call.
        return np.stack([first_output(_engine.bind(arrays)()).copy() for arrays in samples])


def generation_turn() -> dict[str, float]:
    """The seconds for a token, in each of GENERATIONS. No prompt is repeated, so none is cached."""

    def seconds(length: int, count: int) -> float:
        prompt, start = _random.integers(1000, 20000, length), time.perf_counter()
        _engine.generate(prompt, count)
        return (time.perf_counter() - start) / (length + count - 1)

    seconds(2, 4)  # wakes the threads
    return {title: seconds(*sizes) for title, sizes in GENERATIONS.items()}


def work() -> dict[str, int]:
    """The operations in products and convolutions, and the bytes that a call cannot avoid touching."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    model, examples = _engine.model, _engine.workload.examples()
    rules = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=rules) as counter:
        output = first_output(model(*examples))
    # Only a few rows of an embedding are read, unless it is also the output layer.
    layers = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding)]
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    return {
        "flops": counter.get_total_flops(),
        "bytes": sum(each.nbytes for each in (*weights, *examples, output)),
    }


def compile_cold() -> tuple[float, np.ndarray]:
    """The time from a loaded model to its first result, and that result."""
    with _engine.mode():
        _ = _engine.model
    start = time.perf_counter()
    output = prepare()
    return time.perf_counter() - start, output


def compile_layers(layers: int, threads: int) -> dict[str, float]:
    import torch

    import devir

    from harness.workloads import models

    examples = tuple(torch.ones(1, 37, dtype=torch.int64) for _ in range(2))
    # The costs of a first compile, such as imports, would flatter the ratio.
    devir.compile(models.build("deep_encoder", 1), examples, threads=threads)
    gc.collect()
    before = memory("VmRSS")
    model = models.build("deep_encoder", layers)
    start = time.perf_counter()
    devir.compile(model, examples, threads=threads)
    return {"seconds": time.perf_counter() - start, "bytes": memory("VmHWM") - before}
