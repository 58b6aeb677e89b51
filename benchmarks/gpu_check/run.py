"""Checks devir on a real GPU, and times it beside eager PyTorch and torch.compile.

With DEVIR_EMULATE_CUDA=2 it needs no GPU, takes small models, and reports no times.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import callers
import cases
import checks
import released_files
import timing
import torch

import devir
from devir.runtime.cuda.machines import machine

# Two samples share a size, so that a graph is replayed on new data.
SIZES = (4, 4, 3)


class Skipped(Exception):
    pass


def compiled(case: cases.Case, sample: checks.Sample, is_dynamic: bool) -> Any:
    examples = tuple(
        torch.from_numpy(each) if case.device_map else devir.tensor(each, "cuda:0") for each in sample.inputs
    )
    shapes = ({0: torch.export.Dim("size", min=1, max=max(*SIZES, *case.timed))},) * len(examples)
    return devir.compile(
        case.build(),
        examples,
        dynamic_shapes=shapes if is_dynamic else None,
        device_map=case.device_map or {"": "cuda:0"},
    )


def run_case(case: cases.Case, bandwidth: float | None) -> Iterator[str]:
    """Yields lines of times, unless `bandwidth` is None."""
    driver = machine().driver
    if "cuda:1" in (case.device_map or {}).values() and driver.count < 2:
        raise Skipped("there is no cuda:1")
    samples = checks.samples(case, SIZES)
    program = compiled(case, samples[0], is_dynamic=True)
    ways = {"NumPy": callers.HOST} if case.device_map else callers.available(driver.is_emulated)
    for way, caller in ways.items():
        try:
            checks.check_calls(program, samples * 2, caller)
            if caller.capture:
                checks.check_capture(program, samples[:2], caller)
        except Exception as error:
            error.add_note(f"with {way} tensors")
            raise
    for size in () if bandwidth is None else case.timed:
        yield times(case, size, ways.get("PyTorch") or ways.get("CuPy") or callers.HOST, bandwidth)


def times(case: cases.Case, size: int, caller: callers.Caller, bandwidth: float) -> str:
    """Of a program for that size alone, as torch.compile's is. Its results are checked too."""
    (sample,) = checks.samples(case, [size])
    program = compiled(case, sample, is_dynamic=False)
    checks.check_calls(program, [sample] * 3, caller)
    seconds = timing.seconds_per_call(functools.partial(program, *map(caller.place, sample.inputs)))
    found = {"devir": seconds} | timing.peers(case, sample.inputs)
    parts = [
        f"{who} {each}" if isinstance(each, str) else f"{who} {each * 1e3:.4f} ms"
        for who, each in found.items()
    ]
    if case.is_memory_bound:
        moved = sum(each.nbytes for each in (*sample.inputs, *sample.expected))
        parts.append(f"{moved / seconds / bandwidth:.0%} of the copy bandwidth")
    if case.has_target and isinstance(peer_seconds := found.get("torch.compile"), float):
        parts.append(timing.against_target(seconds, peer_seconds, size))
    return f"at {size}: {', '.join(parts)}"


def outcome(run: Callable[[], Iterator[str] | None]) -> str:
    try:
        return "\n    ".join(["ok", *(run() or ())])
    except Skipped as reason:
        return f"skipped: {reason}"
    except Exception as error:  # One run on a borrowed GPU should tell all that it can.
        return " ".join([f"FAILED: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def main(arguments: Sequence[str] | None = None) -> int | str:
    known = cases.PARTS | cases.MODELS | cases.SMALL_MODELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[*known, "released"], help="run this, not all")
    parser.add_argument("--no-times", action="store_true", help="check only the results")
    options = parser.parse_args(arguments)
    try:
        driver = machine().driver
    except devir.Error as error:
        return f"error: {error}"
    torch.backends.cudnn.allow_tf32 = False  # Eager in float32 is the reference.
    print(f"cuda:0 is {driver.properties(0)}" + ("; nothing is timed" if driver.is_emulated else ""))
    if not driver.is_emulated and not torch.cuda.is_available():
        print("this PyTorch cannot use the GPU, so its tensors are not tried and no peer is timed")
    bandwidth = None if driver.is_emulated or options.no_times else timing.copy_bandwidth()
    if bandwidth is not None:
        print(f"copy bandwidth: {bandwidth / 1e9:.0f} GB/s, read and written")

    names = options.only or [
        "released",
        *cases.PARTS,
        *(cases.SMALL_MODELS if driver.is_emulated else cases.MODELS),
    ]
    runs = {
        f"{path.parent.name}/{path.stem}": functools.partial(released_files.check, path, driver.count)
        for path in (released_files.paths() if "released" in names else ())
    }
    runs |= {name: functools.partial(run_case, known[name], bandwidth) for name in names if name in known}
    outcomes = []
    for name, run in runs.items():
        outcomes.append(outcome(run))
        print(f"{name:<24} {outcomes[-1]}", flush=True)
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
