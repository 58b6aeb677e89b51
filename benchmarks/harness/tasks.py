"""The functions that run in a worker."""

from __future__ import annotations

import contextlib
import gc
import math
import time
from typing import Any

import numpy as np

from harness.engines import ENGINES, Call, Devir, Eager, OnnxRuntime
from harness.saved import first_output, memory
from harness.timing import Turn, time_calls
from harness.workloads import WORKLOADS

_call: Call | None = None
_mode: Any = contextlib.nullcontext


def prepare(engine: str, name: str, threads: int) -> np.ndarray:
    """Make this the call that `turn` times, and return its first output."""
    global _call, _mode
    _call = None
    gc.collect()
    _mode = _mode_of(engine)
    with _mode():
        _call = ENGINES[engine](threads).call(WORKLOADS[name])
        return first_output(_call())


def turn(seconds: float) -> Turn:
    with _mode():
        return time_calls(_call, seconds)


def _mode_of(engine: str) -> Any:
    if not issubclass(ENGINES[engine], Eager):
        return contextlib.nullcontext
    import torch

    return torch.inference_mode


def work(name: str) -> dict[str, int]:
    """The operations in products and convolutions, and the bytes that a call cannot avoid touching."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    model, examples = WORKLOADS[name].model(), WORKLOADS[name].examples()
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


def compile_cold(engine: str, name: str, threads: int) -> tuple[float, np.ndarray]:
    """The time from a loaded model to its first result, and that result."""
    workload = WORKLOADS[name]
    with _mode_of(engine)():
        model, examples = workload.model(), workload.examples()
        start = time.perf_counter()
        result = ENGINES[engine](threads).compile(workload, model)(*examples)
        return time.perf_counter() - start, first_output(result)


def compile_layers(layers: int, threads: int) -> dict[str, float]:
    import torch

    import devir

    from harness import models

    examples = tuple(torch.ones(1, 37, dtype=torch.int64) for _ in range(2))
    # The costs of a first compile, such as imports, would flatter the ratio.
    devir.compile(models.build("deep_encoder", 1), examples, threads=threads)
    gc.collect()
    before = memory("VmRSS")
    model = models.build("deep_encoder", layers)
    start = time.perf_counter()
    devir.compile(model, examples, threads=threads)
    return {"seconds": time.perf_counter() - start, "bytes": memory("VmHWM") - before}


def save(engine: str, name: str, threads: int, folder: str) -> str:
    """The path of the file that `engine` deploys."""
    workload = WORKLOADS[name]
    if engine == "onnxruntime":
        return str(OnnxRuntime(threads).exported(workload))
    path = f"{folder}/{name}.devir"
    Devir(threads).compile(workload, workload.model()).save(path)
    return path
