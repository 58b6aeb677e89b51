"""The figures of all runs so far: a cell for each section, workload and engine."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4


@dataclass
class Cell:
    # By quantity, the figure from each round.
    samples: dict[str, list[float]] = field(default_factory=dict)
    failure: str | None = None
    # Cells are strictly comparable only within a run, as a machine's speed drifts.
    run: str = ""
    disturbed: bool = False

    def add(self, **figures: float) -> None:
        for quantity, figure in figures.items():
            self.samples.setdefault(quantity, []).append(figure)

    def median(self, quantity: str = "seconds") -> float | None:
        return None if self.failure else statistics.median(self.samples[quantity])

    def spread(self, quantity: str = "seconds") -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, middle, high = np.quantile(self.samples[quantity], [0.25, 0.5, 0.75])
        return float((high - low) / 2 / middle)


Row = dict[str, Cell]


@dataclass
class Results:
    machine: str
    versions: dict[str, str] = field(default_factory=dict)
    sections: dict[str, dict[str, Row]] = field(default_factory=dict)

    def record(self, section: str, workload: str, row: Row) -> None:
        self.sections.setdefault(section, {}).setdefault(workload, {}).update(row)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_suffix(".partial")
        scratch.write_text(json.dumps(asdict(self), indent=1))
        scratch.replace(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        results = cls(**json.loads(path.read_text()))
        for rows in results.sections.values():
            for row in rows.values():
                row.update({engine: Cell(**cell) for engine, cell in row.items()})
        return results


def median(row: Row, engine: str, quantity: str = "seconds") -> float | None:
    return row[engine].median(quantity) if engine in row else None


def ratio(row: Row, above: Iterable[str], below: str, quantity: str = "seconds") -> float | None:
    """The least figure among the engines `above` that ran, over that of `below`."""
    figures = [figure for engine in above if (figure := median(row, engine, quantity))]
    divisor = median(row, below, quantity)
    return min(figures) / divisor if figures and divisor else None


def mismatch(output: np.ndarray, expected: np.ndarray) -> str | None:
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return f"gave {output.dtype}{list(output.shape)} for eager's {expected.dtype}{list(expected.shape)}"
    # The largest error, since a norm would hide a few wrong elements among millions.
    error = np.abs(output - expected).max() / np.abs(expected).max()
    return None if error <= TOLERANCE else f"differs from eager by {error:.1e} of the largest value"
