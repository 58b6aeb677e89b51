"""How the arguments of a Python call become a plan's, and its results the returned value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from devir.runtime.call.arguments import place_of
from devir.runtime.call.pytree import LEAF, Tree
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Argument, Plan
from devir.runtime.plan.records import Located, record


@record("parameter")
class Parameter:
    name: str
    tree: Tree = LEAF
    is_default: bool = False  # The tree holds only constants, and they are the parameter's default.
    keyword_only: bool = False

    @cached_property
    def is_optional(self) -> bool:
        return self.is_default or (self.tree.kind == "constant" and self.tree.value is None)


@record("layout_rule")
class LayoutRule:
    """The plan's argument at `position` must have this `Place.layout`, for the call in `reason`."""

    position: int
    layout: tuple[int, ...]
    long_dims: tuple[int, ...]  # These must not have size 1.
    reason: Located

    def check(self, argument: Argument, value: Any) -> None:
        place = place_of(argument, value)
        if place.layout() != self.layout or any(
            size == 1 and dim in self.long_dims for dim, size in enumerate(place.shape)
        ):
            raise ArgumentError(
                f"argument '{argument.name}' is not laid out as its example was. Its strides decide which "
                f"memory {self.reason} gives, and so the results; pass it with the example's strides, "
                "or call clone() before a reshape and contiguous() before as_strided"
            )


@record("convention")
class CallingConvention:
    """The parameters' leaves are the plan's arguments in order, and the leaves of `result` its results."""

    parameters: tuple[Parameter, ...]
    result: Tree
    kind: str = "numpy"  # of the results when no argument is a tensor: "numpy", "torch" or "devir"
    layouts: tuple[LayoutRule, ...] = ()

    @staticmethod
    def of(plan: Plan) -> CallingConvention:
        """The plan's arguments by position or name; one result bare, several as a tuple, none as None."""
        count = len(plan.results)
        result = LEAF if count == 1 else Tree.of((LEAF,) * count or None)
        return CallingConvention(tuple(Parameter(argument.name) for argument in plan.arguments), result)

    @cached_property
    def _positional(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if not parameter.keyword_only]

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(parameter.name for parameter in self.parameters)

    @property
    def flat_count(self) -> int | None:
        """The number of positional arguments that need no flattening, if there is such a number."""
        count = sum(not parameter.is_optional for parameter in self.parameters)
        is_flat = all(each.tree == LEAF and not each.keyword_only for each in self.parameters[:count])
        return count if is_flat and not self.layouts else None

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The plan's arguments."""
        if len(args) > len(self._positional):
            raise self._error(
                f"expected at most {len(self._positional)} positional arguments, got {len(args)}"
            )
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name not in self._names:
                raise self._error(f"there is no argument '{name}'")
            if name in given:
                raise self._error(f"argument '{name}' came both by position and by name")
            given[name] = value
        leaves: list[Any] = []
        for parameter in self.parameters:
            if parameter.name in given:
                parameter.tree.flatten(given[parameter.name], parameter.name, leaves)
            elif not parameter.is_optional:
                count = sum(not each.is_optional for each in self.parameters)
                raise self._error(
                    f"argument '{parameter.name}' is missing: expected {count}, got {len(given)}"
                )
        return leaves

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{problem}; the program takes {self}")

    def __str__(self) -> str:
        names = [
            f"{each.name}={each.tree.unflatten(iter(()))!r}" if each.tree.leaves == 0 else each.name
            for each in self.parameters
        ]
        return f"({', '.join(names)})"
