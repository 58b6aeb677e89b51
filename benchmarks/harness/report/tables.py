"""A table for each section."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence

from harness.engines import ENGINES, split
from harness.report.figures import DEEP, SHALLOW, marks, rows_of, slowdown, speedup, table, times, with_notes
from harness.results import Results, Row, median, ratio
from harness.sections import SECTIONS
from harness.workloads import GENERATIONS, WORKLOADS

Column = tuple[str, Callable[[Row], str]]
# In a table with a line for each engine. It is given the workload's name, its row and the engine.
EngineColumn = tuple[str, Callable[[str, Row, str], str]]
_UNITS = {"ms": 1e-3, "s": 1, "MB": 1e6}


def section_table(results: Results, section: str) -> str:
    rows = rows_of(results, section)
    lines = _by_workload(section, rows) if section in _COLUMNS else _by_engine(section, rows)
    failures = [
        f"- {_title(engine)} failed on {WORKLOADS[name].title}: {html.escape(cell.failure, quote=False)}"
        for name, row in rows.items()
        for engine, cell in row.items()
        if cell.failure
    ]
    return with_notes(table(lines), failures)


def _by_workload(section: str, rows: dict[str, Row]) -> list[list[str]]:
    columns = _COLUMNS[section]([engine for engine in ENGINES if any(engine in row for row in rows.values())])
    lines = [["workload", *(title for title, _ in columns)]]
    for name, row in rows.items():
        lines.append([WORKLOADS[name].title + marks([row]), *(text(row) for _, text in columns)])
    return lines


def _by_engine(section: str, rows: dict[str, Row]) -> list[list[str]]:
    columns = _ENGINE_COLUMNS[section]
    lines = [["workload", "engine", *(title for title, _ in columns)]]
    for name, row in rows.items():
        heading = WORKLOADS[name].title + marks([row])
        for engine in (engine for engine in SECTIONS[section].engines if engine in row):
            texts = ("failed" if row[engine].failure else text(name, row, engine) for _, text in columns)
            lines.append([heading, _title(engine), *texts])
            heading = ""
    return lines


def _title(name: str) -> str:
    engine, precision = split(name)
    title = ENGINES[engine].title if engine in ENGINES else engine
    return title if precision == "float32" else f"{title}, {precision}"


def _number(row: Row, engine: str, quantity: str, convert: Callable[[float], float]) -> str:
    if engine not in row or row[engine].failure:
        return "failed" if engine in row else "-"
    cell = row[engine]
    value = convert(cell.median(quantity))
    spread = f" ±{cell.spread(quantity):.0%}" if len(cell.samples[quantity]) > 1 else ""
    return (f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}") + spread


def _in_unit(row: Row, engine: str, unit: str, quantity: str = "seconds") -> str:
    return _number(row, engine, quantity, lambda value: value / _UNITS[unit])


def _figure(engine: str, unit: str, quantity: str = "seconds") -> Column:
    return f"{_title(engine)}, {unit}", lambda row: _in_unit(row, engine, unit, quantity)


def _share_of_ceiling(row: Row) -> str:
    """The least time that the machine allows over devir's, and the limit that sets it."""
    if not (seconds := median(row, "devir")):
        return "-"
    cell = row["devir"]
    flop_rate, bandwidth = cell.median("flop_rate"), cell.median("bandwidth")
    least, limit = max(
        (cell.median("flops") / flop_rate, f"{flop_rate / 1e9:.0f} GFLOP/s"),
        (cell.median("bytes") / bandwidth, f"{bandwidth / 1e9:.0f} GB/s"),
    )
    return f"{least / seconds:.0%} of {limit}"


def _speed(row: Row, name: str, quantity: str = "seconds") -> str:
    """Against the fastest peer, on devir's lines only."""
    engine, precision = split(name)
    value = speedup(row, precision, quantity) if engine == "devir" else None
    return f" ({times(value)})" if value else ""


def _rate(quantity: str) -> EngineColumn:
    def text(name: str, row: Row, engine: str) -> str:
        return _number(row, engine, quantity, lambda seconds: 1 / seconds) + _speed(row, engine, quantity)

    return quantity, text


def _agreement(name: str, row: Row, engine: str) -> str:
    task = WORKLOADS[name].task
    return task.wording.format(median(row, engine, "agreement")) if task else "-"


def _divergence(name: str, row: Row, engine: str) -> str:
    return f"{median(row, engine, 'divergence'):.1e}" if WORKLOADS[name].task else "-"


_QUALITY: Sequence[EngineColumn] = (
    ("agreement", _agreement),
    ("file, MB", lambda name, row, engine: _in_unit(row, engine, "MB", "bytes")),
)
_PRECISION: Sequence[EngineColumn] = (
    ("ms", lambda name, row, engine: _in_unit(row, engine, "ms") + _speed(row, engine)),
    ("error", lambda name, row, engine: f"{median(row, engine, 'error'):.1e}"),
    *_QUALITY,
)
_ENGINE_COLUMNS: dict[str, Sequence[EngineColumn]] = {
    "bf16": _PRECISION,
    "int8": _PRECISION,
    "generation": (
        *map(_rate, GENERATIONS),
        ("KL divergence", _divergence),
        *_QUALITY,
    ),
}
_COLUMNS: dict[str, Callable[[list[str]], list[Column]]] = {
    "latency": lambda engines: [
        *(_figure(engine, "ms") for engine in engines),
        ("speed against the fastest peer", lambda row: times(speedup(row))),
        ("share of the ceiling", _share_of_ceiling),
    ],
    "symbolic": lambda engines: [
        *(_figure(engine, "ms") for engine in engines),
        ("ratio", lambda row: times(ratio(row, ["symbolic"], "devir"))),
    ],
    "busy": lambda engines: [
        column
        for engine in engines
        for column in (
            _figure(engine, "ms", "busy"),
            ("slowdown", lambda row, engine=engine: times(slowdown(row, engine))),
        )
    ],
    "compile": lambda engines: [
        *(_figure(engine, "s") for engine in engines),
        ("ratio", lambda row: times(ratio(row, ["devir"], "inductor"))),
    ],
    "depth": lambda engines: [
        _figure(depth, unit, quantity)
        for unit, quantity in (("s", "seconds"), ("MB", "bytes"))
        for depth in (SHALLOW, DEEP)
    ],
    "saved": lambda engines: [
        *(_figure(engine, "s") for engine in engines),
        *(_figure(engine, "MB", "bytes") for engine in engines),
    ],
}
