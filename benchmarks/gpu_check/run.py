"""Runs the GPU check's bundle, and times it on a real GPU. It needs only NumPy, llvmlite and CuPy.

With DEVIR_EMULATE_CUDA=2 it needs no GPU and no CuPy, and reports no times.
"""

from __future__ import annotations

import checkout  # noqa: F401

# isort: split
import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import callers
import numpy as np
import timing

import devir
from devir.runtime.cuda.machines import machine

Arrays = Sequence[np.ndarray]


class Mismatch(Exception):
    pass


def read_samples(path: Path, count: int) -> list[tuple[Arrays, Arrays]]:
    with np.load(path) as file:

        def arrays(prefix: str) -> Arrays:
            return [file[name] for name in file.files if name.startswith(prefix)]

        return [(arrays(f"in{sample}_"), arrays(f"out{sample}_")) for sample in range(count)]


def is_on_gpu(program: Any) -> bool:
    return not program.plan.arguments[0].device.is_cpu


def check(
    program: Any, samples: Sequence[tuple[Arrays, Arrays]], caller: callers.Caller, tolerance: float
) -> None:
    """All calls are made before any result is read, so that they can overlap if they wrongly may."""
    with caller.stream():
        returned = [program(*map(caller.place, inputs)) for inputs, _ in samples]
        for results, (_, wanted) in zip(returned, samples, strict=True):
            for result, expected in zip(
                results if isinstance(results, tuple) else [results], wanted, strict=True
            ):
                compare(caller.fetch(result), expected, tolerance)


def compare(got: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise Mismatch(f"got {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}")
    error, norm = (np.linalg.norm(each) for each in (got.astype(float) - expected, expected.astype(float)))
    if not error <= (tolerance * norm if got.dtype.kind == "f" else 0):
        raise Mismatch(f"the error's norm is {error:.3g}, and the expected result's {norm:.3g}")


def times(
    name: str, program: Any, sample: tuple[Arrays, Arrays], case: dict[str, Any], bandwidth: float
) -> str:
    """On one sample, repeated or cut to the timed batch, whose results are checked too."""
    inputs, results = (
        [np.resize(x, (case["timed_batch"], *x.shape[1:])) for x in arrays] for arrays in sample
    )
    caller = callers.available(False)["CuPy"] if is_on_gpu(program) else callers.HOST
    check(program, [(inputs, results)], caller, case["tolerance"])
    arguments = [caller.place(each) for each in inputs]
    seconds = timing.seconds_per_call(lambda: program(*arguments))
    found = {"devir": seconds} | (
        timing.peers(name, inputs, case["is_memory_bound"]) if is_on_gpu(program) else {}
    )
    parts = [
        f"{who} {each}" if isinstance(each, str) else f"{who} {each * 1e3:.4f} ms"
        for who, each in found.items()
    ]
    if case["is_memory_bound"]:
        moved = sum(each.nbytes for each in (*inputs, *results))
        parts.append(f"{moved / seconds / bandwidth:.0%} of the copy bandwidth")
    return ", ".join(parts)


def run_case(folder: Path, name: str, case: dict[str, Any], bandwidth: float | None) -> str:
    driver, doing = machine().driver, "loading"
    try:
        program = devir.load(folder / f"{name}.devir")
        if missing := [str(device) for device in program.plan.devices() if device.index >= driver.count]:
            return f"skipped: there is no {missing[0]}"
        samples = read_samples(folder / f"{name}.npz", case["samples"])
        ways = callers.available(driver.is_emulated) if is_on_gpu(program) else {"NumPy": callers.HOST}
        for way, caller in ways.items():
            doing = f"with {way} tensors"
            check(program, samples * 2, caller, case["tolerance"])
        doing = "at the timed size"
        return "ok" if bandwidth is None else f"ok  {times(name, program, samples[0], case, bandwidth)}"
    except Exception as error:  # One run on a borrowed GPU should tell all that it can.
        return f"FAILED {doing}: {type(error).__name__}: {error}"


def main(arguments: Sequence[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `make gpu-bundle` wrote")
    parser.add_argument("--no-times", action="store_true", help="check only the results")
    options = parser.parse_args(arguments)
    try:
        cases, driver = json.loads((options.folder / "cases.json").read_text()), machine().driver
    except (OSError, ValueError) as error:
        return f"error: cannot read the bundle: {error}; write it with `make gpu-bundle`"
    except devir.Error as error:
        return f"error: {error}"
    print(f"cuda:0 is {driver.properties(0)}" + ("; nothing is timed" if driver.is_emulated else ""))
    bandwidth = None if driver.is_emulated or options.no_times else timing.copy_bandwidth()
    if bandwidth is not None:
        print(f"copy bandwidth: {bandwidth / 1e9:.0f} GB/s, read and written")
    outcomes = []
    for name, case in cases.items():
        outcomes.append(run_case(options.folder, name, case, bandwidth))
        print(f"{name:<16} {outcomes[-1]}", flush=True)
    passed, failed, skipped = (
        sum(each.startswith(word) for each in outcomes) for word in ("ok", "FAILED", "skipped")
    )
    print(
        f"{passed} passed, {failed} failed, {skipped} skipped"
        + (", on emulated GPUs" if driver.is_emulated else "")
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
