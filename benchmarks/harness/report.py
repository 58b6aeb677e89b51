"""The results as Markdown."""

from __future__ import annotations

import html
import re
import statistics
from collections.abc import Callable, Iterable, Sequence

from harness.engines import ENGINES, PEERS
from harness.results import Cell, Results, Row, median, ratio
from harness.sections import LAYERS
from harness.workloads import WORKLOADS

Column = tuple[str, Callable[[Row], str]]
_SHALLOW, _DEEP = (f"{layers} layers" for layers in LAYERS)
_UNITS = {"ms": 1e-3, "s": 1, "MB": 1e6}
_MARKS = {"†": "The figures come from separate runs.", "‡": "The machine was not idle."}


def speedup(row: Row) -> float | None:
    return ratio(row, PEERS, "devir")


def ceiling(cell: Cell) -> tuple[float, str]:
    """The least time that the machine allows, and the limit that sets it."""
    flop_rate, bandwidth = cell.median("flop_rate"), cell.median("bandwidth")
    return max(
        (cell.median("flops") / flop_rate, f"{flop_rate / 1e9:.0f} GFLOP/s"),
        (cell.median("bytes") / bandwidth, f"{bandwidth / 1e9:.0f} GB/s"),
    )


def rows_of(results: Results, section: str) -> dict[str, Row]:
    rows = results.sections.get(section, {})
    return {name: rows[name] for name in WORKLOADS if name in rows}


def blocks(results: Results) -> dict[str, str]:
    """The text for each marked section of the docs."""
    versions = ", ".join(f"{package} {version}" for package, version in sorted(results.versions.items()))
    texts = {"machine": f"{results.machine}.\n\nVersions: {versions}.", "targets": _targets(results)}
    for section, make_columns in _COLUMNS.items():
        rows = rows_of(results, section)
        engines = [engine for engine in ENGINES if any(engine in row for row in rows.values())]
        texts[section] = _section(rows, make_columns(engines)) if rows else "Not measured."
    return texts


def fill(page: str, texts: dict[str, str]) -> str:
    """`page` with each text put between `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, text in texts.items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"the page has no section '{name}'; add <!-- {name} --> and <!-- /{name} -->")
        page = f"{page[: found.start(1)]}\n{text}\n{page[found.end(1) :]}"
    return page


def _table(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], ["---"] * len(lines[0]), *lines[1:]))


def _section(rows: dict[str, Row], columns: Sequence[Column]) -> str:
    lines, notes = [["workload", *(title for title, _ in columns)]], []
    for name, row in rows.items():
        title = WORKLOADS[name].title
        lines.append([title + _marks([row]), *(text(row) for _, text in columns)])
        notes += [
            f"- {_title(engine)} failed on {title}: {html.escape(cell.failure, quote=False)}"
            for engine, cell in row.items()
            if cell.failure
        ]
    return _with_notes(_table(lines), notes)


def _marks(rows: Iterable[Row]) -> str:
    rows = list(rows)
    is_mixed = any(len({cell.run for cell in row.values()}) > 1 for row in rows)
    return " †" * is_mixed + " ‡" * any(cell.disturbed for row in rows for cell in row.values())


def _with_notes(table: str, notes: Sequence[str] = ()) -> str:
    notes = [*notes, *(f"- {mark} {meaning}" for mark, meaning in _MARKS.items() if mark in table)]
    return "\n".join([table, "", *notes]).strip()


def _title(engine: str) -> str:
    return ENGINES[engine].title if engine in ENGINES else engine


def _figure(engine: str, unit: str, quantity: str = "seconds") -> Column:
    def text(row: Row) -> str:
        if engine not in row or row[engine].failure:
            return "failed" if engine in row else "-"
        cell = row[engine]
        value = cell.median(quantity) / _UNITS[unit]
        spread = f" ±{cell.spread(quantity):.0%}" if len(cell.samples[quantity]) > 1 else ""
        return (f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}") + spread

    return f"{_title(engine)}, {unit}", text


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _share(row: Row) -> float | None:
    seconds = median(row, "devir")
    return seconds and ceiling(row["devir"])[0] / seconds


def _slowdown(row: Row, engine: str) -> float | None:
    seconds = median(row, engine)
    return seconds and median(row, engine, "busy") / seconds


def _share_text(row: Row) -> str:
    share = _share(row)
    return "-" if share is None else f"{share:.0%} of {ceiling(row['devir'])[1]}"


_COLUMNS: dict[str, Callable[[list[str]], list[Column]]] = {
    "latency": lambda engines: [
        *(_figure(engine, "ms") for engine in engines),
        ("speed against the fastest peer", lambda row: _times(speedup(row))),
        ("share of the ceiling", _share_text),
    ],
    "symbolic": lambda engines: [
        *(_figure(engine, "ms") for engine in engines),
        ("ratio", lambda row: _times(ratio(row, ["symbolic"], "devir"))),
    ],
    "busy": lambda engines: [
        column
        for engine in engines
        for column in (
            _figure(engine, "ms", "busy"),
            ("slowdown", lambda row, engine=engine: _times(_slowdown(row, engine))),
        )
    ],
    "compile": lambda engines: [
        *(_figure(engine, "s") for engine in engines),
        ("ratio", lambda row: _times(ratio(row, ["devir"], "inductor"))),
    ],
    "depth": lambda engines: [
        _figure(depth, unit, quantity)
        for unit, quantity in (("s", "seconds"), ("MB", "bytes"))
        for depth in (_SHALLOW, _DEEP)
    ],
    "saved": lambda engines: [
        *(_figure(engine, "s") for engine in engines),
        *(_figure(engine, "MB", "bytes") for engine in engines),
    ],
}


def _targets(results: Results) -> str:
    lines = [["what", "measured", "target", "met"]]

    def add(
        what: str,
        section: str,
        measure: Callable[[Row], float | None],
        combine: Callable[[list[float]], float],
        *,
        names: Sequence[str] = (),
        least: float = 0,
        most: float = 0,
    ) -> None:
        rows = rows_of(results, section)
        chosen = [rows.get(name, {}) for name in names or rows]
        values = [value for row in chosen if (value := measure(row)) is not None]
        value = combine(values) if values else None
        is_met = value is not None and (value >= least if least else value <= most)
        # A workload that failed or was left out must not improve the verdict.
        is_whole = len(values) == len(chosen)
        part = "" if is_whole or not values else f" ({len(values)} of {len(chosen)} workloads)"
        verdict = "unknown" if value is None or (is_met and not is_whole) else "yes" if is_met else "no"
        target = f"at least {least:.2f}x" if least else f"at most {most:.2f}x"
        lines.append([what, _times(value) + part + _marks(chosen), target, verdict])

    def quotient(above: str, below: str, quantity: str = "seconds") -> Callable[[Row], float | None]:
        return lambda row: ratio(row, [above], below, quantity)

    models, small = ([name for name, w in WORKLOADS.items() if w.kind == k] for k in ("model", "small"))
    mean, call = statistics.geometric_mean, quotient("devir", "onnxruntime")
    add("speed of whole models, geometric mean", "latency", speedup, mean, names=models, least=1.25)
    add("speed of whole models, worst", "latency", speedup, min, names=models, least=1)
    add("speed of small workloads, worst", "latency", speedup, min, names=small, least=0.95)
    add("speed of the pointwise chain", "latency", speedup, min, names=["chain"], least=3)
    add("time of the 16-element call, to ONNX Runtime's", "latency", call, max, names=["call"], most=0.5)
    add("speed of decoding, to the bandwidth ceiling", "latency", _share, min, names=["smollm2"], least=0.8)
    add(
        "time with symbolic sizes, to static, worst", "symbolic", quotient("symbolic", "devir"), max, most=1.1
    )
    add("cold compile time, to Inductor's, worst", "compile", quotient("devir", "inductor"), max, most=1 / 3)
    add("compile time at ten times the layers", "depth", quotient(_DEEP, _SHALLOW), max, most=12)
    add("compile memory at ten times the layers", "depth", quotient(_DEEP, _SHALLOW, "bytes"), max, most=12)
    memory = quotient("devir", "onnxruntime", "bytes")
    add("peak memory of a saved program, to ONNX Runtime's, worst", "saved", memory, max, most=1)
    return _with_notes(_table(lines))
