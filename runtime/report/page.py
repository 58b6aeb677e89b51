"""The report as one HTML page. Names reach it escaped, or as JSON that the script sets as text."""

from __future__ import annotations

import base64
import hashlib
import json
import string
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from devir.runtime.report.activity import Event, Usage
from devir.runtime.report.chart import memory_chart
from devir.runtime.report.outline import Fold, label_of, outline
from devir.runtime.report.wording import USAGE_COLUMNS, counted, escaped, printable, summary, usage_cells
from devir.runtime.units import format_bytes

# How many the style sheet has for GPUs.
_COLOURS = 6


def render(title: str, remarks: Sequence[str], devices: Mapping[str, Usage], events: Sequence[Event]) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    colours = {name: f"gpu{(at - 1) % _COLOURS}" if at else "cpu" for at, name in enumerate(devices)}
    steps = [event for event in events if event.kind in ("kernel", "copy")]
    copies = [event for event in steps if event.kind == "copy"]
    root = outline(events)
    numbers = {event: number for number, event in enumerate(root.events())}
    columns = list(devices)
    tree = {"open": True, "children": [_tree(child, numbers, columns) for child in root.children]}
    graph = {"columns": list(colours.items()), "tree": tree}
    return string.Template(template).substitute(
        title=escaped(title),
        summary=summary(devices, copies),
        remarks="".join(f"<li>{escaped(remark)}</li>" for remark in remarks),
        devices=_device_table(devices, colours),
        memory="".join(
            f'<figure class="{colours[name]}">{_chip(name, colours)}'
            f"{memory_chart(name, usage, steps)}</figure>"
            for name, usage in devices.items()
        ),
        steps=counted(len(steps), "step"),
        copies=_copy_table(copies, numbers, colours),
        graph=json.dumps(graph, separators=(",", ":")).replace("<", "\\u003c").replace(">", "\\u003e"),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _chip(device: str, colours: Mapping[str, str]) -> str:
    return f'<span class="chip {colours[device]}">{device}</span>'


def _row(tag: str, cells: Sequence[str], attributes: str = "") -> str:
    return f"<tr{attributes}>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _device_table(devices: Mapping[str, Usage], colours: Mapping[str, str]) -> str:
    end = None if any(usage.budget is not None for usage in devices.values()) else -1
    rows = [_row("td", [_chip(name, colours), *usage_cells(usage)[:end]]) for name, usage in devices.items()]
    return f'<table class="devices">{_row("th", ["device", *USAGE_COLUMNS[:end]])}{"".join(rows)}</table>'


def _copy_table(copies: Sequence[Event], numbers: Mapping[Event, int], colours: Mapping[str, str]) -> str:
    if not copies:
        return '<p class="quiet">Nothing is copied between devices.</p>'
    rows = []
    for copy in copies:
        short = copy.source.rpartition("/")[2]
        cells = [
            f"{_chip(copy.origin, colours)} → {_chip(copy.device, colours)}",
            format_bytes(copy.nbytes),
            escaped(copy.reason),
            f'<code title="{escaped(copy.source)}">{escaped(short)}</code>',
        ]
        rows.append(_row("td", cells, f' data-event="{numbers[copy]}" tabindex="0"'))
    head = _row("th", ["route", "size", "reason", "source line"])
    return f'<div class="scroll"><table class="copies">{head}{"".join(rows)}</table></div>'


def _tree(item: Fold | Event, numbers: Mapping[Event, int], columns: list[str]) -> dict[str, Any]:
    node: dict[str, Any] = {"label": printable(label_of(item)), "module": printable(item.module)}
    if isinstance(item, Fold) and len(item.children) == 1:
        return _tree(item.children[0], numbers, columns) | {"owner": node["label"]}
    if isinstance(item, Fold):
        children = [_tree(child, numbers, columns) for child in item.children]
        return node | {"open": item.is_open, "children": children}
    node |= {
        "kind": item.kind,
        "column": columns.index(item.device),
        "inputs": [numbers[e] for e in item.inputs],
    }
    if item.kind == "copy":
        node |= {"origin": columns.index(item.origin), "bytes": item.nbytes, "reason": printable(item.reason)}
    elif item.kind == "kernel":
        node |= {"kernel": printable(item.name), "ops": [printable(op) for op in item.ops]}
    return node | {"source": printable(item.source), "result": printable(item.result)}
