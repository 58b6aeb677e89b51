"""Tells the user what runs in PyTorch instead, and what cannot run at all."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

Function = Callable[..., Any]

_warned: set[str] = set()


def announce(what: str, reason: str) -> None:
    """Once in a process for each `what`."""
    if what not in _warned:
        warnings.warn(f"devir runs {what} in PyTorch: {reason}", stacklevel=1)
        _warned.add(what)


def raising(error: Exception) -> Function:
    """Dynamo would wrap an error that a back end raises while it compiles, but not one from a call."""

    def refuse(*arguments: Any) -> NoReturn:
        raise error

    return refuse
