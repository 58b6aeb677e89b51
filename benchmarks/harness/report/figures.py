"""What the tables, the targets and the plot share: figures derived from rows, and their text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from harness.engines import PEERS, at
from harness.results import Results, Row, median, ratio
from harness.sections import LAYERS
from harness.workloads import WORKLOADS

SHALLOW, DEEP = (f"{layers} layers" for layers in LAYERS)
_MARKS = {"†": "The figures come from separate runs.", "‡": "The machine was not idle."}


def rows_of(results: Results, section: str) -> dict[str, Row]:
    rows = results.sections.get(section, {})
    return {name: rows[name] for name in WORKLOADS if name in rows}


def speedup(row: Row, precision: str = "float32", quantity: str = "seconds") -> float | None:
    """Of devir over the fastest peer at that precision."""
    return ratio(row, [at(peer, precision) for peer in PEERS], at("devir", precision), quantity)


def slowdown(row: Row, engine: str) -> float | None:
    seconds = median(row, engine)
    return seconds and median(row, engine, "busy") / seconds


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def table(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], ["---"] * len(lines[0]), *lines[1:]))


def marks(rows: Iterable[Row]) -> str:
    rows = list(rows)
    is_mixed = any(len({cell.run for cell in row.values()}) > 1 for row in rows)
    return " †" * is_mixed + " ‡" * any(cell.disturbed for row in rows for cell in row.values())


def with_notes(text: str, notes: Sequence[str] = ()) -> str:
    notes = [*notes, *(f"- {mark} {meaning}" for mark, meaning in _MARKS.items() if mark in text)]
    return "\n".join([text, "", *notes]).strip()
