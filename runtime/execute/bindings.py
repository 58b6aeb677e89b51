"""Evaluates a plan's bindings into the words of a frame."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from devir.runtime.errors import ArgumentError
from devir.runtime.interop.adapter import Signature
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import (
    Arena,
    Arithmetic,
    Check,
    Dim,
    Literal,
    Plan,
    Slot,
    State,
    View,
    Weight,
)
from devir.runtime.plan.scalars import OPERATIONS
from devir.runtime.plan.words import from_word, to_word


def _checker(check: Check) -> Callable[..., Any]:
    def apply(condition: Any, *values: Any) -> Any:
        if not condition:
            texts = [*map(str, values), *[""] * len(check.parts)]
            raise ArgumentError("".join(part + text for part, text in zip(check.parts, texts, strict=False)))
        return condition

    return apply


class Bindings:
    """A plan's bindings, sorted once so that a new set of sizes costs one pass over its arithmetic."""

    def __init__(self, plan: Plan, resident: Callable[[Weight | State], Storage]) -> None:
        self._resident: list[Storage] = []  # Frames point into them.
        self.arenas = [binding for binding in plan.bindings if isinstance(binding, Arena)]
        self._views = [binding for binding in plan.bindings if isinstance(binding, View)]
        self._dims = [binding for binding in plan.bindings if isinstance(binding, Dim)]
        self._scalars = [
            (i, argument) for i, argument in enumerate(plan.arguments) if argument.device is None
        ]
        self._values: list[Any] = [0] * plan.slots
        self._operations: list[tuple[Slot, Callable[..., Any], tuple[Slot, ...]]] = []
        for binding in plan.bindings:
            match binding:
                case Literal(slot, value):
                    self._values[slot] = value
                case Weight(slot) | State(slot):
                    self._resident.append(resident(binding))
                    self._values[slot] = self._resident[-1].address
                case Arithmetic(slot, name, operands):
                    self._operations.append((slot, OPERATIONS[name], operands))
                case Check(condition, _, values):
                    self._operations.append((condition, _checker(binding), (condition, *values)))
        self._words = array("q", map(to_word, self._values))

    def evaluate(self, signatures: Sequence[Signature]) -> array[int]:
        """A frame that lacks only the addresses of arenas, views and tensors."""
        values, words = self._values[:], self._words[:]
        for position, argument in self._scalars:
            words[argument.slot] = signatures[position]
            values[argument.slot] = from_word(signatures[position], argument.dtype)
        for dim in self._dims:
            *_, shape = signatures[dim.argument]
            values[dim.slot] = words[dim.slot] = shape[dim.dim]
        for slot, operation, operands in self._operations:
            values[slot] = value = operation(*map(values.__getitem__, operands))
            words[slot] = to_word(value)
        return words

    def place_views(self, words: array[int]) -> None:
        """Fill in the views, once the arenas have their addresses."""
        for view in self._views:
            words[view.slot] = words[view.arena] + words[view.offset]
