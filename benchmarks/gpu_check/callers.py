"""The ways in which a user may hand a program GPU tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import devir


@dataclass(frozen=True)
class Caller:
    place: Callable[[np.ndarray], Any]  # on cuda:0
    fetch: Callable[[Any], np.ndarray]
    stream: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Captures a call in the current stream. It gives the call's results, and a way to replay it.
    capture: Callable[[Callable[[], Any]], tuple[Any, Callable[[], object]]] | None = None


HOST = Caller(np.asarray, np.asarray)


def _strided(array: np.ndarray) -> Any:
    return devir.tensor(np.stack([array, array], -1), "cuda:0")[..., 1]


def _capture_with_cupy(call: Callable[[], Any]) -> tuple[Any, Callable[[], object]]:
    import cupy

    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        results = call()
    finally:
        graph = stream.end_capture()
    return results, graph.launch


def _capture_with_torch(call: Callable[[], Any]) -> tuple[Any, Callable[[], object]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return results, graph.replay


def available(is_emulated: bool) -> dict[str, Caller]:
    found = {
        "devir": Caller(lambda array: devir.tensor(array, "cuda:0"), np.asarray),
        "strided devir": Caller(_strided, np.asarray),
    }
    if is_emulated:
        return found
    import cupy

    found["CuPy"] = Caller(
        cupy.asarray, cupy.asnumpy, lambda: cupy.cuda.Stream(non_blocking=True), _capture_with_cupy
    )
    found["DLPack"] = Caller(
        lambda array: devir.from_dlpack(cupy.asarray(array)),
        lambda result: cupy.asnumpy(cupy.from_dlpack(result)),
    )
    if torch.cuda.is_available():
        found["PyTorch"] = Caller(
            lambda array: torch.from_numpy(array).cuda(),
            lambda result: result.cpu().numpy(),
            lambda: torch.cuda.stream(torch.cuda.Stream()),
            _capture_with_torch,
        )
    return found
