"""The ways in which a user may hand a program GPU tensors."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import devir


@dataclass(frozen=True)
class Caller:
    place: Callable[[np.ndarray], Any]  # on cuda:0
    fetch: Callable[[Any], np.ndarray]
    stream: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


HOST = Caller(np.asarray, np.asarray)


def _strided(array: np.ndarray) -> Any:
    return devir.tensor(np.stack([array, array], -1), "cuda:0")[..., 1]


def torch_with_cuda() -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def available(is_emulated: bool) -> dict[str, Caller]:
    found = {
        "devir": Caller(lambda array: devir.tensor(array, "cuda:0"), np.asarray),
        "strided devir": Caller(_strided, np.asarray),
    }
    if is_emulated:
        return found
    import cupy

    found["CuPy"] = Caller(cupy.asarray, cupy.asnumpy, lambda: cupy.cuda.Stream(non_blocking=True))
    found["DLPack"] = Caller(
        lambda array: devir.from_dlpack(cupy.asarray(array)),
        lambda result: cupy.asnumpy(cupy.from_dlpack(result)),
    )
    if torch := torch_with_cuda():
        found["PyTorch"] = Caller(
            lambda array: torch.from_numpy(array).cuda(),
            lambda result: result.cpu().numpy(),
            lambda: torch.cuda.stream(torch.cuda.Stream()),
        )
    return found
