"""The report as an object, and as text."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping, Sequence

from devir.runtime.cuda import machines
from devir.runtime.device import Device
from devir.runtime.errors import Error
from devir.runtime.files import path_text, replacing
from devir.runtime.plan import Executable
from devir.runtime.report import page
from devir.runtime.report.activity import events_of, example_words, usage_of
from devir.runtime.report.wording import USAGE_COLUMNS, printable, remarks, summary, usage_cells
from devir.runtime.units import format_bytes


class Explanation:
    """Where a program runs, and why each copy exists. Print it, or let a notebook show it."""

    def __init__(self, executable: Executable, weights: Mapping[Device, int]) -> None:
        plan, notes = executable.plan, executable.notes
        if notes is None:
            raise Error(f"'{plan.name}' was saved without what explains it; compile it again")
        words = example_words(plan, notes)
        self._title, self._events = plan.name, events_of(plan, notes, words)
        self.devices = usage_of(executable, notes, words, weights, self._events)
        self.copies = tuple(event for event in self._events if event.kind == "copy")
        self.emulated = len(self.devices) > 1 and machines.is_emulating()
        self._remarks = remarks(notes.symbols, self.emulated)

    def __repr__(self) -> str:
        rows: list[Sequence[str]] = [("device", *USAGE_COLUMNS)]
        rows += [(device, *usage_cells(usage)) for device, usage in self.devices.items()]
        if all(usage.budget is None for usage in self.devices.values()):
            rows = [row[:-1] for row in rows]
        lines = [f"{self._title}: {summary(self.devices, self.copies)}", *self._remarks, "", *_aligned(rows)]
        for number, copy in enumerate(self.copies, 1):
            where = (copy.source or "an unknown line") + (f" ({copy.module})" if copy.module else "")
            lines += [
                "",
                f"copy {number}: {copy.origin} -> {copy.device}, {format_bytes(copy.nbytes)}",
                f"  at {where}",
                f"  because {copy.reason}",
            ]
        return "\n".join(map(printable, lines))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no other file and no network."""
        with replacing(path_text(path)) as stream:
            stream.write(self._page().encode())

    def _page(self) -> str:
        return page.render(self._title, self._remarks, self.devices, self._events)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles, ids and script apart from the notebook's, and from other reports'.
        return (
            '<iframe title="devir report" sandbox="allow-scripts" '
            f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(self._page())}"></iframe>'
        )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
