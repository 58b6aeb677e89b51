"""Import rules for PyTorch ops that devir does not know."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from devir.runtime.errors import ArgumentError

Rule = TypeVar("Rule", bound=Callable[..., Any])


def import_rule(name: str) -> Callable[[Rule], Rule]:
    """Declare what the custom op "library::name" computes. Declaring it imports PyTorch.

    The rule takes the op's arguments in the order of its schema, with each tensor as a `devir.Array`. It
    returns an array, or a tuple of them.
    """
    if not isinstance(name, str) or not re.fullmatch(r"(?!aten::)\w+::\w+", name):
        raise ArgumentError(f"{name!r} does not name a custom PyTorch op; write it as 'library::name'")
    from devir.frontend.rules.registry import rule

    def register(function: Rule) -> Rule:
        rule(name)(lambda call, *arguments: function(*arguments))
        return function

    return register
