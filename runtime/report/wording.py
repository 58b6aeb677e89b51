"""The phrases that the text and the page share."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence

from devir.runtime.report.activity import Event, Usage
from devir.runtime.units import format_bytes

USAGE_COLUMNS = ("ops", "kernels", "weights", "scratch", "results", "peak memory", "budget")


def printable(text: str) -> str:
    """A name from the model must not move the cursor, turn the text around or fail to encode."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def counted(number: int, noun: str) -> str:
    plural = "copies" if noun == "copy" else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def summary(devices: Mapping[str, Usage], copies: Sequence[Event]) -> str:
    ops, kernels = sum(each.ops for each in devices.values()), sum(each.kernels for each in devices.values())
    moved = f" ({format_bytes(sum(copy.nbytes for copy in copies))})" if copies else ""
    return f"{counted(ops, 'op')} in {counted(kernels, 'kernel')}, {counted(len(copies), 'copy')}{moved}"


def remarks(symbols: Mapping[str, int], is_emulated: bool) -> list[str]:
    sizes = ", ".join(f"{name} = {value}" for name, value in symbols.items())
    return [f"sizes count at their examples: {sizes}"] * bool(sizes) + ["the GPUs are emulated"] * is_emulated


def usage_cells(usage: Usage) -> list[str]:
    amounts = usage.weights, usage.scratch, usage.results, usage.peak_bytes, usage.budget
    shown = ("" if nbytes is None else format_bytes(nbytes) for nbytes in amounts)
    return [f"{usage.ops:,}", f"{usage.kernels:,}", *shown]
