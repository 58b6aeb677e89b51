"""How long kernels and copies take. docs/guide/placement.md describes the model and its file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from devir.lowering.placement.solver.workload import Work
from devir.runtime import cache
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError

_NANOSECONDS = 10**9
_LARGEST_FIGURE = 1e30


@dataclass(frozen=True)
class Figures:
    """One device's speed. The last two describe a copy to it."""

    launch_seconds: float
    operations_per_second: float
    memory_bytes_per_second: float
    copy_seconds: float
    copy_bytes_per_second: float


# Round numbers for a few server cores, and for a data-centre GPU on PCIe 4.
DEFAULT_FIGURES = {
    "cpu": Figures(0.5e-6, 200e9, 25e9, 15e-6, 12e9),
    "cuda": Figures(5e-6, 15e12, 800e9, 10e-6, 12e9),
}


@dataclass(frozen=True)
class CostModel:
    """Times in whole nanoseconds. `figures` goes by a device's name, and failing that by its type's."""

    figures: Mapping[str, Figures] = field(default_factory=lambda: DEFAULT_FIGURES)

    def of(self, device: Device) -> Figures:
        return self.figures.get(str(device)) or self.figures[str(device.type)]

    def run_time(self, work: Work, device: Device) -> int:
        figures = self.of(device)
        return work.launches * round(figures.launch_seconds * _NANOSECONDS) + max(
            _time(work.operations, figures.operations_per_second),
            _time(work.traffic, figures.memory_bytes_per_second),
        )

    def copy_time(self, nbytes: int, destination: Device) -> int:
        figures = self.of(destination)
        return round(figures.copy_seconds * _NANOSECONDS) + _time(nbytes, figures.copy_bytes_per_second)

    @staticmethod
    def load(path: str) -> CostModel:
        """The defaults, with what the calibration file overrides, if `path` names one."""
        if not path:
            return CostModel()
        try:
            return CostModel(_parse(json.loads(Path(path).read_bytes())))
        except (OSError, ValueError, RecursionError) as error:
            raise ArgumentError(f"cannot use the calibration file {path!r}: {error}") from None


def calibration_path() -> Path | None:
    """Where `devir devices --calibrate` keeps its figures."""
    return (folder := cache.root()) and folder / "calibration.json"


def stored_calibration() -> Path | None:
    path = calibration_path()
    return path if path and os.path.isfile(path) else None


def _time(amount: int, per_second: float) -> int:
    return amount * _NANOSECONDS // round(per_second)  # in integers, since a shape can overflow a float


def _parse(document: Any) -> dict[str, Figures]:
    if not isinstance(document, dict) or not all(isinstance(entry, dict) for entry in document.values()):
        raise ValueError('it must map devices to figures, as in {"cuda": {"launch_seconds": 4e-6}}')
    names = [figure.name for figure in fields(Figures)]
    entries = {Device.of(key): entry for key, entry in document.items()}
    figures = dict(DEFAULT_FIGURES)
    for device in sorted(entries, key=str):  # "cuda" comes before "cuda:1", which builds on it
        for name, value in entries[device].items():
            if name not in names:
                raise ValueError(f"there is no figure {name!r}; use {', '.join(names)}")
            least = 1 if name.endswith("per_second") else 0
            if type(value) not in (int, float) or not least <= value <= _LARGEST_FIGURE:
                raise ValueError(
                    f"{name} of {device} is {value!r}; use a number from {least} to {_LARGEST_FIGURE}"
                )
        figures[str(device)] = replace(figures[str(device.type)], **entries[device])
    return figures
