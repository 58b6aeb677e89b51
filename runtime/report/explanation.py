"""The report as an object, and as text."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping, Sequence

from devir.runtime.cuda import machines
from devir.runtime.device import Device
from devir.runtime.errors import Error
from devir.runtime.files import path_text, replacing
from devir.runtime.plan import Budget, Plan
from devir.runtime.report import page
from devir.runtime.report.activity import events_of, example_words, in_turn, usage_of
from devir.runtime.report.forecast import forecast_lines
from devir.runtime.report.wording import USAGE_COLUMNS, printable, remarks, summary, usage_cells
from devir.runtime.units import format_bytes


class _Section:
    """One entry."""

    def __init__(self, plan: Plan, budgets: Mapping[Device, Budget], weights: Mapping[Device, int]) -> None:
        if plan.examples is None:
            raise Error(f"'{plan.name}' was saved without what explains it; compile it again")
        words = example_words(plan, plan.examples)
        self.name, self.symbols = plan.name, plan.examples.symbols
        self.events = events_of(plan, plan.examples, words)
        self.devices = usage_of(plan, budgets, plan.examples, words, weights, self.events)
        self.forecast = forecast_lines(plan.examples.forecast) if plan.examples.forecast else []
        self.copies = [event for event in self.events if event.kind == "copy"]

    def text(self, is_emulated: bool) -> str:
        rows: list[Sequence[str]] = [("device", *USAGE_COLUMNS)]
        rows += [(device, *usage_cells(usage)) for device, usage in self.devices.items()]
        if all(usage.budget is None for usage in self.devices.values()):
            rows = [row[:-1] for row in rows]
        lines = [f"{self.name}: {summary(self.devices, self.copies)}", *remarks(self.symbols, is_emulated)]
        lines += ["", *_aligned(rows)]
        if self.forecast:
            lines += ["", self.forecast[0], *(f"  {line}" for line in self.forecast[1:])]
        for number, copy in enumerate(self.copies, 1):
            where = (copy.source or "an unknown line") + (f" ({copy.module})" if copy.module else "")
            lines += [
                "",
                f"copy {number}: {copy.origin} -> {copy.device}, {format_bytes(copy.nbytes)}",
                f"  at {where}",
                f"  because {copy.reason}",
            ]
        return "\n".join(map(printable, lines))


class Explanation:
    """Where a program runs, and why each copy exists. Print it, or let a notebook show it.

    With several entries, `devices` and `copies` describe one call of each, in turn.
    """

    def __init__(
        self, plans: Sequence[Plan], budgets: Mapping[Device, Budget], weights: Mapping[Device, int]
    ) -> None:
        weights = {device: 0 for plan in plans for device in plan.devices()} | dict(weights)
        self._sections = sections = [_Section(plan, budgets, weights) for plan in plans]
        self.devices = {
            name: in_turn([each.devices[name] for each in sections]) for name in sections[0].devices
        }
        self.copies = tuple(copy for each in sections for copy in each.copies)
        self.emulated = len(self.devices) > 1 and machines.is_emulating()
        if len(sections) > 1:  # The page then folds by entry first.
            for section in sections:
                for event in section.events:
                    event.entry = section.name

    def __repr__(self) -> str:
        return "\n\n".join(section.text(self.emulated) for section in self._sections)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no other file and no network."""
        with replacing(path_text(path)) as stream:
            stream.write(self._page().encode())

    def _page(self) -> str:
        title = ", ".join(section.name for section in self._sections)
        symbols = {name: value for section in self._sections for name, value in section.symbols.items()}
        events = [event for section in self._sections for event in section.events]
        forecasts = [f"{each.name}: {line}" for each in self._sections for line in each.forecast]
        return page.render(title, remarks(symbols, self.emulated) + forecasts, self.devices, events)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles, ids and script apart from the notebook's, and from other reports'.
        return (
            '<iframe title="devir report" sandbox="allow-scripts" '
            f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(self._page())}"></iframe>'
        )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
