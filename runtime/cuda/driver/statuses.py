"""CUDA's errors: how they are reported, and how those that would invalidate a capture are avoided."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from devir.runtime.cuda.driver.libcuda import RELAXED_CAPTURE
from devir.runtime.errors import DeviceError

# CUDA's error numbers, which are the same in its runtime and its driver.
OUT_OF_MEMORY, NO_DEVICE, PEER_ALREADY_ENABLED, TOO_MANY_PEERS = 2, 100, 704, 711
CAPTURE_INVALIDATED = 901
REMEDIES = {
    OUT_OF_MEMORY: "the GPU is out of memory; free some, or use smaller sizes",
    209: "this GPU is too old for the program's code",
    218: "this GPU or its driver is too old for the program's code",
    222: "the NVIDIA driver is too old for the program's code; update it",
    906: "a stream that waits for the default one is being captured; capture a non-blocking stream",
}

_P = ParamSpec("_P")
_T = TypeVar("_T")


def reporting(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """CuPy's errors are RuntimeErrors with a `status`."""

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(*args, **kwargs)
        except RuntimeError as error:
            if not hasattr(error, "status"):
                raise
            remedy = REMEDIES.get(
                error.status, "run the program under devir.emulate_cuda() to look for a cause"
            )
            raise DeviceError(f"CUDA failed in {method.__name__}: {error}; {remedy}") from None

    return call


def relaxed(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """For what would invalidate a capture by PyTorch, in any thread, though it has no part in that graph."""

    @reporting
    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        driver: Any = args[0]
        mode = driver.libcuda.exchange_capture_mode(RELAXED_CAPTURE)
        try:
            return method(*args, **kwargs)
        finally:
            driver.libcuda.exchange_capture_mode(mode)

    return call
