"""The latency table as a picture."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from harness.engines import ENGINES, PEERS
from harness.report.figures import rows_of, speedup
from harness.results import Results, ratio
from harness.workloads import WORKLOADS

_WIN, _LOSS = "#2a78b5", "#d1603d"


def draw(results: Results, path: Path) -> None:
    rows = rows_of(results, "latency")
    figure = Figure(figsize=(9, 1.8 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for place, row in enumerate(rows.values()):
        value = speedup(row)
        labels.append(f"{value:.2f}x" if value else "no result")
        if value:
            axes.barh(place, value - 1, left=1, height=0.6, color=_WIN if value >= 1 else _LOSS)
    others = [
        engine for engine in ENGINES if engine != "devir" and any(engine in row for row in rows.values())
    ]
    for engine, marker in zip(others, "osD^vP", strict=False):
        values = [ratio(row, PEERS, engine) or float("nan") for row in rows.values()]
        axes.plot(
            values, range(len(rows)), marker, color="0.2", ms=5, mfc="none", label=ENGINES[engine].title
        )
    axes.axvline(1, color="0.2", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set_xlabel("speed against the fastest peer, in float32; bars are devir")
    axes.set_yticks(range(len(rows)), [WORKLOADS[name].title.replace("`", "") for name in rows])
    axes.secondary_yaxis("right").set_ticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.set_title(results.machine, fontsize=10)
    if others:
        figure.legend(loc="outside lower center", ncols=len(others), frameon=False)
    # The same figures give the same file, and its text stays text.
    with matplotlib.rc_context({"svg.hashsalt": "devir", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
