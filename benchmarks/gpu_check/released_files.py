"""Runs the programs for GPUs that each release saved, which are in test/released."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import ROOT
from checks import Sample, compare, listed

import devir

sys.path.append(str(ROOT / "test"))
from released import sources
from released.sources import ramp


def _cache() -> torch.nn.Module:
    model = sources.Cache()
    model(ramp(80), torch.tensor([1]))  # It was saved after this call.
    return model


def _ids() -> tuple[torch.Tensor, ...]:
    return (torch.tensor([3, 0, 19, 7, 7]),)


# For each file, what makes its eager model and what makes its inputs.
PROGRAMS: dict[str, tuple[Callable[[], Any], Callable[[], tuple[torch.Tensor, ...]]]] = {
    "cuda": (lambda: sources.ramped(sources.Encoder()), _ids),
    "two-gpus": (lambda: sources.ramped(sources.Encoder()), _ids),
    "budget": (lambda: sources.ramped(sources.Encoder(64)), _ids),
    "on-gpu": (lambda: lambda x: (x @ x.T).exp().sum(1).cumsum(0), lambda: (ramp(5, 4),)),
    "by-value": (lambda: torch.mul, lambda: (ramp(3), torch.tensor(-3.0))),
    "half": (lambda: sources.half_product, lambda: (ramp(3, 8).half(), ramp(8, 2).half())),
    "state-cuda": (_cache, lambda: (ramp(80), torch.tensor([2]))),
    "written-cuda": (lambda: sources.write_input, lambda: (ramp(2, 3), ramp(3))),
}


def paths() -> list[Path]:
    return sorted(path for path in ROOT.glob("test/released/version-*/*.devir") if path.stem in PROGRAMS)


def check(path: Path, gpu_count: int) -> None:
    """The second call makes graphs, and the third replays them."""
    program, (make_model, make_inputs) = devir.load(path), PROGRAMS[path.stem]
    if missing := [str(each) for each in program.plan.devices() if (each.index or 0) >= gpu_count]:
        program = devir.load(path, dict.fromkeys(missing, "cuda:0"))
    model = make_model()
    for _ in range(3):
        with torch.no_grad():
            expected = [each.numpy() for each in listed(model(*make_inputs()))]
        pairs = zip(make_inputs(), program.plan.arguments, strict=True)
        results = program(*(devir.tensor(value, argument.device) for value, argument in pairs))
        compare(list(map(np.asarray, listed(results))), Sample((), expected, 1e-4))
