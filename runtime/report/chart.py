"""A device's memory over the course of a call, as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence

from devir.runtime.report.activity import Event, Usage
from devir.runtime.report.wording import escaped
from devir.runtime.units import format_bytes

# The drawing is stretched to its box, so its text is HTML beside it.
_HEIGHT = 100
# Weights never change and would dwarf the rest, so they are a band from here down.
_BASE = 80
_MOST_BARS = 400


def memory_chart(device: str, usage: Usage, steps: Sequence[Event]) -> str:
    span = max(usage.peak_bytes - usage.weights, 1)

    def y(nbytes: int) -> str:
        return f"{_BASE * (1 - (nbytes - usage.weights) / span):.2f}"

    stride = max(math.ceil(len(steps) / _MOST_BARS), 1)
    starts = range(0, len(steps), stride)
    outline, marks = [f"M0 {y(usage.weights)}"], []
    for x, start in enumerate(starts):
        peak = max(range(start, min(start + stride, len(steps))), key=usage.in_use.__getitem__)
        outline.append(f"V{y(usage.in_use[peak])}H{x + 1}")
        if any(step.kind == "copy" and step.device == device for step in steps[start : start + stride]):
            marks.append(f'<path class="arrival" d="M{x + 0.5} {_HEIGHT + 3}v7"/>')
        where = f"{format_bytes(usage.in_use[peak])} at step {peak + 1}, {steps[peak].name}"
        title = escaped(where + (f" in {steps[peak].module}" if steps[peak].module else ""))
        marks.append(f'<rect class="bar" x="{x}" width="1" height="{_HEIGHT}"><title>{title}</title></rect>')
    width, base = max(len(starts), 1), y(usage.weights)
    return (
        f'<div class="axis"><span>{format_bytes(usage.peak_bytes)}</span>'
        f"<span>{format_bytes(usage.weights)}</span></div>"
        f'<svg viewBox="0 0 {width} {_HEIGHT + 10}" preserveAspectRatio="none" role="img" '
        f'aria-label="memory of {device}">'
        f'<path class="weights" d="M0 {base}H{width}V{_HEIGHT}H0z"/>'
        f'<path class="live" d="{"".join(outline)}V{base}z"/>'
        f'<path class="floor" d="M0 {_HEIGHT}H{width}"/>'
        f'<path class="peak" d="M0 0H{width}"/>{"".join(marks)}</svg>'
    )
