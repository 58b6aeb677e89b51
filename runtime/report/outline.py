"""Folds a program's events by module, so that any number of them starts as one screen."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from devir.runtime.report.activity import Event

# A fold with more children is cut into ranges.
_MOST_CHILDREN = 32
# How many rows the page starts with, and how deep modules nest before the rest of a path is one name.
_FIRST_ROWS = 32
_DEEPEST = 24
_ALIKE = 0.7

Path = tuple[str, ...]


@dataclass(eq=False)
class Fold:
    """Events that follow each other. `module` is their common path, and empty for a mere range."""

    label: str
    children: list[Fold | Event]
    module: str = ""
    is_open: bool = False

    def events(self) -> list[Event]:
        nested = (child.events() if isinstance(child, Fold) else [child] for child in self.children)
        return list(itertools.chain.from_iterable(nested))


def outline(events: Sequence[Event]) -> Fold:
    ordered = _beside_readers(events)
    root = Fold("", _children(list(zip(_paths(ordered), ordered, strict=True)), 0), is_open=True)
    # The largest open first, and those of about one size together, so that a model's layers look alike.
    closed, rows = _sized(root), len(root.children)
    while closed:
        least = _ALIKE * max(closed.values())
        batch = [fold for fold, size in closed.items() if size >= least]
        rows += sum(len(fold.children) for fold in batch)
        if rows > _FIRST_ROWS:
            break
        for fold in batch:
            fold.is_open = True
            del closed[fold]
            closed |= _sized(fold)
    return root


def _sized(fold: Fold) -> dict[Fold, int]:
    return {child: len(child.events()) for child in fold.children if isinstance(child, Fold)}


def label_of(item: Fold | Event) -> str:
    if isinstance(item, Fold):
        return item.label
    if item.kind == "kernel":
        return " · ".join(dict.fromkeys(item.ops)) or item.name
    return {"argument": item.name, "result": f"result {item.name}"}.get(item.kind, "copy")


def _beside_readers(events: Sequence[Event]) -> list[Event]:
    """A copy starts as early as it can, but is easier to follow right before what needs it."""
    ordered: dict[Event, None] = {}
    for event in events:
        if event.kind != "copy":
            needed = [event]
            for each in needed:
                needed += [source for source in each.inputs if source not in ordered]
            ordered |= dict.fromkeys(reversed(needed))
    return list(ordered | dict.fromkeys(events))


def _paths(events: Sequence[Event]) -> list[Path]:
    """A weight's copy goes with its reader. Any other stands between the modules around it, in plain view."""
    paths = [tuple(event.module.split(".", _DEEPEST)) if event.module else () for event in events]
    following: Path = ()
    for position in reversed(range(len(events))):
        if events[position].kind == "copy":
            paths[position] = following
        else:
            following = paths[position]
    for position, event in enumerate(events):
        if event.kind == "copy" and event.inputs:
            pairs = zip(paths[position - 1], paths[position], strict=False)
            paths[position] = tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return [(event.entry, *path) if event.entry else path for event, path in zip(events, paths, strict=True)]


def _children(entries: list[tuple[Path, Event]], depth: int) -> list[Fold | Event]:
    children: list[Fold | Event] = []
    for step, run in itertools.groupby(entries, key=lambda entry: entry[0][depth : depth + 1]):
        group = list(run)
        if not step:
            children += [event for _, event in group]
            continue
        inner = _children(group, depth + 1)
        if len(inner) == 1 and isinstance(inner[0], Fold):
            children.append(Fold(f"{step[0]}.{inner[0].label}", inner[0].children, inner[0].module))
        else:
            children.append(Fold(step[0], inner, ".".join(group[0][0][: depth + 1])))
    return _in_ranges(children)


def _in_ranges(children: list[Fold | Event]) -> list[Fold | Event]:
    """A few copies stay outside the ranges."""
    named = [(child, label_of(child), label_of(child)) for child in children]
    copies: set[Fold | Event] = {each for each in children if isinstance(each, Event) and each.kind == "copy"}
    apart = copies if len(copies) <= _MOST_CHILDREN // 4 else set()
    while len(named) > _MOST_CHILDREN:
        size = min(math.isqrt(len(named)) + 1, _MOST_CHILDREN)
        runs = [list(run) for _, run in itertools.groupby(named, lambda each: each[0] in apart and each[0])]
        named = []
        for part in (run[start : start + size] for run in runs for start in range(0, len(run), size)):
            first, last = part[0][1], part[-1][2]
            fold = Fold(f"{first} … {last}", [child for child, _, _ in part])
            named.append((fold, first, last) if len(part) > 1 else part[0])
    return [child for child, _, _ in named]
