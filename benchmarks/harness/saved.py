"""Runs a saved program in a process that imports nothing else, as a deployed application would.

python -m harness.saved ENGINE PROGRAM THREADS INPUTS.npz OUTPUT.npy
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CALLS = 3


def open_onnx(path: str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def bind_onnx(session: Any, arrays: list[np.ndarray]) -> Callable[[], Any]:
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]
    return functools.partial(session.run, outputs, dict(zip(inputs, arrays, strict=True)))


def open_devir(path: str, threads: int) -> Any:
    import devir

    return devir.load(path)  # The file states its threads.


def bind_devir(program: Any, arrays: list[np.ndarray]) -> Callable[[], Any]:
    if hasattr(program, "generate"):
        return functools.partial(program.generate, *arrays, max_new_tokens=1, do_sample=False)
    return functools.partial(program, *arrays)


def first_output(result: Any) -> np.ndarray:
    return np.asarray(result[0] if isinstance(result, list | tuple) else result)


def memory(field: str) -> int:
    """VmRSS or VmHWM, in bytes. The peak that `getrusage` gives starts at the parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def main(engine: str, path: str, threads: str, inputs: str, output: str) -> None:
    load, bind = {"devir": (open_devir, bind_devir), "onnxruntime": (open_onnx, bind_onnx)}[engine]
    call = bind(load(path, int(threads)), list(np.load(inputs).values()))
    call()
    ready = time.monotonic()
    # An engine may plan its memory after the first call.
    for _ in range(CALLS - 1):
        call()
    print(ready, memory("VmHWM"))
    np.save(output, first_output(call()))


if __name__ == "__main__":
    main(*sys.argv[1:])
