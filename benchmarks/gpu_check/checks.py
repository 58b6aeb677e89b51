"""Compares a program's results with eager PyTorch's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from callers import Caller
from cases import Case

import devir

Arrays = Sequence[np.ndarray]


class Mismatch(Exception):
    pass


class Sample(NamedTuple):
    inputs: Arrays
    expected: Arrays
    tolerance: float  # of the error's norm, relative to the result's


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def samples(case: Case, sizes: Iterable[int]) -> list[Sample]:
    """What eager gives in float32. In a lower precision, devir may be off by twice as much as eager is."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    exact, rounded, found = case.build().float().to(device), case.build().to(device), []
    for size in sizes:
        inputs = case.inputs(size)
        with torch.no_grad():
            expected, eagers = (
                [each.cpu().numpy() for each in listed(model(*(x.to(device) for x in inputs)))]
                for model in (exact, rounded)
            )
        tolerance = max(case.tolerance, *(2 * _error(*pair) for pair in zip(eagers, expected, strict=True)))
        found.append(Sample([each.numpy() for each in inputs], expected, tolerance))
    return found


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got.astype(float) - expected) / (np.linalg.norm(expected.astype(float)) or 1))


def compare(results: Arrays, sample: Sample) -> None:
    for got, expected in zip(results, sample.expected, strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            raise Mismatch(f"got {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}")
        allowed = sample.tolerance if got.dtype.kind == "f" else 0
        if not (error := _error(got, expected)) <= allowed:
            raise Mismatch(f"the relative error is {error:.3g}, and {allowed:.3g} is allowed")


def check_calls(program: Any, given: Sequence[Sample], caller: Caller) -> None:
    """All calls are made before any result is read, so that they can overlap if they wrongly may."""
    with caller.stream():
        returned = [program(*map(caller.place, sample.inputs)) for sample in given]
        for results, sample in zip(returned, given, strict=True):
            compare(list(map(caller.fetch, listed(results))), sample)


def check_capture(program: Any, given: Sequence[Sample], caller: Caller) -> None:
    """Replays a captured call on each sample, all of one size, between calls outside the graph."""
    with caller.stream():
        arguments = list(map(caller.place, given[0].inputs))
        try:
            results, replay = caller.capture(lambda: program(*arguments))
        except devir.Error as error:
            if "must wait" in str(error):
                return
            raise
        for sample in given:
            for argument, values in zip(arguments, sample.inputs, strict=True):
                argument[...] = caller.place(values)
            replay()
            check_calls(program, given, caller)
            compare(list(map(caller.fetch, listed(results))), sample)
