"""Measures the host's share of a call on a GPU, against a CuPy, a driver and a cuBLAS that do nothing.

It needs no GPU. The figures are CPU time in devir's own code, so they leave out what CUDA itself would take.
"""

from __future__ import annotations

import ctypes
import itertools
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

import cases
import numpy as np
import torch

import devir
from devir.runtime.cuda.driver import libcuda
from devir.runtime.cuda.libraries import cublas, cublaslt

ROUNDS, CALLS, LENGTHS = 15, 300, range(16, 128)
DEVICE = types.SimpleNamespace(id=0)


class Idle:
    """A module whose other functions do nothing."""

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, lambda *args: 1)
        return vars(self)[name]


def idle_library(signatures: dict[str, tuple[Any, ...]]) -> Any:
    """Its functions convert their arguments, and then call one of the C library's that only returns 0."""
    nothing = ctypes.cast(ctypes.CDLL(None).pthread_mutexattr_destroy, ctypes.c_void_p).value
    return Idle(**{name: ctypes.CFUNCTYPE(ctypes.c_int, *each)(nothing) for name, each in signatures.items()})


class Array:
    """As from a caching allocator, no two in a row have one address, and the addresses come again."""

    device, flags = DEVICE, types.SimpleNamespace(c_contiguous=True)
    _pointers = itertools.cycle([types.SimpleNamespace(ptr=block << 40) for block in range(1, 6)])

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype, self.data = shape, dtype, next(self._pointers)


def find_one_algorithm(*arguments: Any) -> int:
    arguments[-1]._obj.value = 1
    return 0


def install_idle_cuda() -> None:
    addresses, pinned = itertools.count(1 << 50, 1 << 36), []

    def host_alloc(nbytes: int, flags: int) -> int:
        pinned.append(np.zeros(nbytes, np.uint8))
        return pinned[-1].ctypes.data

    runtime = Idle(
        CUDARuntimeError=RuntimeError,
        malloc=lambda nbytes: next(addresses),
        hostAlloc=host_alloc,
        getDeviceProperties=lambda _: {"name": b"idle", "totalGlobalMem": 1 << 36, "major": 8, "minor": 0},
    )
    stream = types.SimpleNamespace(ptr=7)  # not the default one, which would save a call
    cuda = Idle(runtime=runtime, driver=Idle(), get_current_stream=lambda ordinal: stream)
    sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda, ndarray=Array, empty=Array)
    libcuda.library = lambda: idle_library(libcuda.SIGNATURES)
    libcuda.Libcuda.node_count = lambda self, graph: 1
    cublas.library = lambda: idle_library(cublas.SIGNATURES)
    lt = idle_library(cublaslt.SIGNATURES)
    lt.cublasLtMatmulAlgoGetHeuristic = find_one_algorithm
    cublaslt.library = lambda: lt


def compiled(case: cases.Case, dynamic: dict[int, Any] | None = None) -> tuple[Any, tuple[torch.Tensor, ...]]:
    inputs = case.inputs(1)
    examples = inputs if case.device_map else tuple(devir.tensor(each, "cuda:0") for each in inputs)
    shapes = dynamic and (dynamic,) * len(inputs)
    return devir.compile(case.build(), examples, dynamic_shapes=shapes, device="cuda:0"), inputs


def microseconds(program: Callable[..., Any], calls: Iterable[list[Any]]) -> float:
    """The mean over these calls."""
    calls, start = list(calls), time.thread_time()
    for arguments in calls:
        program(*arguments)
    return (time.thread_time() - start) / len(calls) * 1e6


def known_sizes(program: Any, make: Callable[[], list[Any]]) -> float:
    return statistics.median(microseconds(program, [make() for _ in range(CALLS)]) for _ in range(ROUNDS))


def main() -> None:
    install_idle_cuda()

    def on_gpu(inputs: Iterable[torch.Tensor], length: int | None = None) -> list[Array]:
        return [Array((1, length) if length else tuple(each.shape), each.numpy().dtype) for each in inputs]

    def report(what: str, spent: float, target: int) -> None:
        print(f"{what:<48} {spent:7.1f} us (the target is under {target})", flush=True)

    mlp, inputs = compiled(cases.PARTS["graph_replay"])
    report("an MLP, at changing addresses", known_sizes(mlp, lambda: on_gpu(inputs)), 30)
    tensors = [devir.tensor(each, "cuda:0") for each in inputs]
    report("an MLP, with devir's tensors", known_sizes(mlp, lambda: tensors), 30)
    mlp, inputs = compiled(cases.PARTS["from_the_cpu"])
    report("an MLP, from the CPU and back", known_sizes(mlp, lambda: [each.numpy() for each in inputs]), 30)

    minilm, inputs = compiled(cases.MODELS["minilm"], {1: torch.export.Dim("length", min=1, max=512)})
    report("MiniLM, at changing addresses", known_sizes(minilm, lambda: on_gpu(inputs)), 30)
    each_length = [microseconds(minilm, [on_gpu(inputs, length)]) for length in LENGTHS]
    report("MiniLM, at a new length", statistics.median(each_length), 1000)
    each_length = [microseconds(minilm, [on_gpu(inputs, length)]) for length in LENGTHS]
    print(
        f"{'MiniLM, making the graph when a length comes again':<48} {statistics.median(each_length):7.1f} us"
    )


if __name__ == "__main__":
    main()
