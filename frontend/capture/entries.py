"""What `entries=` asks for: methods of one model, each with its example inputs."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from devir.runtime.errors import ArgumentError

_EXAMPLE = "entries={'encode': dict(args=(x,))}"
_KEYS = ("args", "kwargs", "dynamic_shapes")


@dataclass(frozen=True)
class Entry:
    function: Any
    args: Any = ()
    kwargs: Any = None
    dynamic_shapes: Any = None


def entries_of(model: Any, entries: Any) -> dict[str, Entry]:
    if isinstance(model, torch.export.ExportedProgram):
        raise ArgumentError("an ExportedProgram has one entry; leave out entries=, or pass the model itself")
    if not isinstance(entries, Mapping) or not entries:
        raise ArgumentError(f"entries must name at least one method of the model, as in {_EXAMPLE}")
    for name, given in entries.items():
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"entries[{name!r}] is a {type(given).__name__}; give a dict, as in {_EXAMPLE}"
            )
        if unknown := [key for key in given if key not in _KEYS]:
            raise ArgumentError(f"entries[{name!r}] has the key {unknown[0]!r}; it takes {', '.join(_KEYS)}")
    return {name: Entry(_method(model, name), **given) for name, given in entries.items()}


def _method(model: Any, name: Any) -> Any:
    if name == "forward" and isinstance(model, torch.nn.Module):
        return model  # Calling the module runs its hooks too.
    if not isinstance(name, str) or not callable(getattr(model, name, None)):
        public = [each for each in dir(model) if not each.startswith("_")]
        near = [
            each for each in difflib.get_close_matches(str(name), public) if callable(getattr(model, each))
        ]
        advice = f"did you mean {near[0]!r}?" if near else "the keys are the names of the model's methods"
        raise ArgumentError(
            f"entries names {name!r}, which is not a method of {type(model).__name__}; {advice}"
        )
    return getattr(model, name)
