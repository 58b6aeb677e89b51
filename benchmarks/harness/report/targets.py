"""The project's targets, and whether the results meet them."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.engines import PEERS, at
from harness.report.figures import DEEP, SHALLOW, marks, rows_of, slowdown, speedup, table, times
from harness.results import Results, Row, median, ratio
from harness.sections import SECTIONS
from harness.workloads import GENERATIONS, WORKLOADS

Measure = Callable[[Row], float | None]


@dataclass(frozen=True)
class Target:
    what: str
    section: str
    measure: Measure
    least: float = 0
    most: float = 0
    # By default, the section's own.
    workloads: Sequence[str] = ()
    # Of the workloads' figures, instead of the worst.
    is_mean: bool = False
    text: Callable[[float | None], str] = times

    def line(self, results: Results) -> list[str]:
        rows = rows_of(results, self.section)
        chosen = [rows.get(name, {}) for name in self.workloads or SECTIONS[self.section].workloads]
        values = [value for row in chosen if (value := self.measure(row)) is not None]
        combine = statistics.geometric_mean if self.is_mean else min if self.least else max
        value = combine(values) if values else None
        is_met = value is not None and (value >= self.least if self.least else value <= self.most)
        # A workload that failed or was left out must not improve the verdict.
        is_whole = len(values) == len(chosen)
        part = "" if is_whole or not values else f" ({len(values)} of {len(chosen)} workloads)"
        verdict = "unknown" if value is None or (is_met and not is_whole) else "yes" if is_met else "no"
        target = f"at least {self.text(self.least)}" if self.least else f"at most {self.text(self.most)}"
        return [self.what, self.text(value) + part + marks(chosen), target, verdict]


def verdicts(results: Results, section: str) -> str:
    targets = (*_float32(), *_narrow(), *_generation(), *_costs())
    lines = [each.line(results) for each in targets if each.section == section]
    return table([["what", "measured", "target", "met"], *lines])


def _float32() -> Iterator[Target]:
    models, small = ([name for name, w in WORKLOADS.items() if w.kind == k] for k in ("model", "small"))
    yield Target(
        "speed of whole models, geometric mean", "latency", speedup, 1.3, workloads=models, is_mean=True
    )
    yield Target("speed of whole models, worst", "latency", speedup, 1.1, workloads=models)
    yield Target("speed of small workloads, worst", "latency", speedup, 0.95, workloads=small)
    yield Target("speed of the pointwise chain", "latency", speedup, 3, workloads=["chain"])
    call = _quotient("devir", "onnxruntime")
    yield Target(
        "time of the 16-element call, to ONNX Runtime's", "latency", call, most=0.5, workloads=["call"]
    )
    yield Target(
        "time with symbolic sizes, to static, worst", "symbolic", _quotient("symbolic", "devir"), most=1.1
    )
    yield Target("slowdown with every core busy, to ONNX Runtime's, worst", "busy", _slowdowns, most=1)


def _narrow() -> Iterator[Target]:
    for precision in ("bf16", "int8"):
        speed = functools.partial(speedup, precision=precision)
        error = functools.partial(_errors, precision=precision)
        yield Target(f"speed in {precision}, geometric mean", precision, speed, 1.25, is_mean=True)
        yield Target(f"speed in {precision}, worst", precision, speed, 1)
        yield Target(f"error in {precision}, to the fastest peer's, worst", precision, error, most=1)


def _generation() -> Iterator[Target]:
    generation, *prompts = GENERATIONS
    for precision, least, most_divergence in (("bf16", 1, None), ("int8", 1.25, 2), ("int4", 1.25, 1)):
        for quantity, bound in ((generation, least), *((prompt, 1.5) for prompt in prompts)):
            speed = functools.partial(speedup, precision=precision, quantity=quantity)
            yield Target(f"speed in {precision}, {quantity}", "generation", speed, bound)
        if most_divergence:
            measure = _quotient(at("devir", precision), at("llama.cpp", precision), "divergence")
            yield Target(
                f"KL divergence in {precision}, to llama.cpp's", "generation", measure, most=most_divergence
            )
    seconds = functools.partial(median, engine="devir")
    for section, what, most in (("compile", "a loaded model", 15), ("saved", "a saved file", 0.5)):
        yield Target(
            f"first token from {what}", section, seconds, most=most, workloads=["smollm2"], text=_seconds
        )


def _costs() -> Iterator[Target]:
    models = [name for name in SECTIONS["compile"].workloads if WORKLOADS[name].kind == "model"]
    cold, memory = _quotient("devir", "inductor"), _quotient("devir", "onnxruntime", "bytes")
    yield Target("cold compile time, to Inductor's, worst", "compile", cold, most=1 / 3, workloads=models)
    yield Target("compile time at ten times the layers", "depth", _quotient(DEEP, SHALLOW), most=12)
    yield Target(
        "compile memory at ten times the layers", "depth", _quotient(DEEP, SHALLOW, "bytes"), most=12
    )
    yield Target(
        "peak memory of a saved program, to ONNX Runtime's, worst", "saved", memory, most=1, workloads=models
    )


def _quotient(above: str, below: str, quantity: str = "seconds") -> Measure:
    return lambda row: ratio(row, [above], below, quantity)


def _slowdowns(row: Row) -> float | None:
    ours, theirs = slowdown(row, "devir"), slowdown(row, "onnxruntime")
    return ours and theirs and ours / theirs


def _errors(row: Row, precision: str) -> float | None:
    peers = [name for peer in PEERS if median(row, name := at(peer, precision))]
    if not peers:
        return None
    return ratio(row, [at("devir", precision)], min(peers, key=lambda peer: median(row, peer)), "error")


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g} s"
