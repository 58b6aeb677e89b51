"""What runs in PyTorch is announced, and what devir fails to compile runs there."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx

from devir.frontend.origins import position_of
from devir.frontend.torch_internals import is_dynamo_signal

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


def or_in_pytorch(compile: Callable[[], Function], module: fx.GraphModule) -> Function:
    """What `compile` gives or, if it fails, `module` as it is."""
    try:
        try:
            return compile()
        except Exception as error:
            if is_dynamo_signal(error) or isinstance(error, Warning):
                raise
            where = next(filter(None, map(position_of, module.graph.nodes)), None)
            cause = str(error).strip().partition("\n")[0]
            announce(f"the graph at {where}" if where else "a graph", f"{type(error).__name__}: {cause}")
            return module.forward
    except Warning as warning:  # The user has made warnings errors.
        return raising(warning)
