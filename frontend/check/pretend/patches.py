"""Replaces attributes until a check ends."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from devir.frontend.check.machine import Machine


class Patches(contextlib.ExitStack):
    """A replacement acts as the original after the check, since a module may have imported it meanwhile."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def set(self, owner: Any, name: str, value: Any) -> None:
        """The attribute may be missing: that depends on PyTorch's build and version."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of a function or a method become `wrapper(original, ...)`."""
        original: Any = getattr(owner, name, None)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return (
                wrapper(original, *args, **kwargs) if self.machine.is_running else original(*args, **kwargs)
            )

        self._set_with_aliases(owner, name, replacement)

    def replace(self, owner: Any, **functions: Callable[..., Any]) -> None:
        for name, function in functions.items():
            self.wrap(owner, name, lambda _, *args, _function=function, **kwargs: _function(*args, **kwargs))

    def replace_class(
        self,
        owner: Any,
        name: str,
        make: Callable[..., Any],
        is_instance: Callable[[Any], bool],
        **attributes: Any,
    ) -> None:
        original, machine = getattr(owner, name), self.machine

        class StandIn(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return (make if machine.is_running else original)(*args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, original) or is_instance(value)

            def __getattr__(cls, attribute: str) -> Any:
                return getattr(original, attribute)

        self._set_with_aliases(owner, name, StandIn(name, (), {"__module__": owner.__name__, **attributes}))

    def _set_with_aliases(self, owner: Any, name: str, value: Any) -> None:
        """`torch.cuda.memory_stats` is also `torch.cuda.memory.memory_stats`, where PyTorch calls it."""
        original = getattr(owner, name, None)
        home = getattr(original, "__module__", None) or ""
        is_in_submodule = home.startswith(getattr(owner, "__name__", "") + ".") and home != "torch._C"
        if is_in_submodule and getattr(sys.modules.get(home), name, None) is original:
            self.set(sys.modules[home], name, value)
        self.set(owner, name, value)
