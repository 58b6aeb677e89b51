"""How a routine of a vendor's library is declared."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from devir.runtime.dtypes import DType
from devir.runtime.plan.records import RECORDS, record

# A file holds a slot, but the compiler puts sizes and values of the IR here too.
if TYPE_CHECKING:
    Integer: TypeAlias = Any
else:
    Integer = int


@record("span")
class Span:
    address: Integer
    nbytes: Integer


Input: TypeAlias = Span
Output: TypeAlias = Span


class Routine:
    """A record whose fields are the arguments of one call.

    Those of the types `Output`, `Input` and `Integer` are operands of `devir_host.library_call`. They hold
    values of the IR while compiling, slots in a plan, and addresses and numbers in a call. Any other field
    is an option, which is fixed when compiling.
    """

    tag: ClassVar[str]
    device_type: ClassVar[str]

    @staticmethod
    def named(tag: str) -> type[Routine]:
        known = {name: cls for name, cls in RECORDS.items() if issubclass(cls, Routine)}
        if tag not in known:
            raise ValueError(f"has the unknown routine {tag!r}; use one of {', '.join(known)}")
        return known[tag]

    @classmethod
    @functools.cache
    def _names(cls, role: str) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.type == role]  # type: ignore[arg-type]

    @classmethod
    @functools.cache
    def _option_types(cls) -> dict[str, str]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return {
            each.name: str(each.type) for each in fields if each.type not in ("Output", "Input", "Integer")
        }

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to do, when it holds numbers."""
        return False

    def _values(self, role: str) -> list[Any]:
        return [getattr(self, name) for name in self._names(role)]

    def flattened(self) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
        """The buffers that it writes, those that it reads, the sizes of all those, and its integers."""
        outputs, inputs = self._values("Output"), self._values("Input")
        extents = [span.nbytes for span in outputs + inputs]
        return (
            [span.address for span in outputs],
            [span.address for span in inputs],
            extents,
            self._values("Integer"),
        )

    def options(self) -> dict[str, bool | int | str]:
        values = {name: getattr(self, name) for name in self._option_types()}
        return {name: value.name if isinstance(value, DType) else value for name, value in values.items()}

    @classmethod
    def of(
        cls,
        writes: Sequence[Any],
        reads: Sequence[Any],
        extents: Sequence[Any],
        integers: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Self:
        """Undoes `flattened` and `options`. Raises ValueError for what the routine does not take."""
        for role, given in (("Output", writes), ("Input", reads), ("Integer", integers)):
            if len(given) != len(cls._names(role)):
                raise ValueError(f"needs the {role.lower()}s ({', '.join(cls._names(role))}) for {cls.tag}")
        types = cls._option_types()
        if options.keys() != types.keys():
            raise ValueError(f"needs the options ({', '.join(types)}) for {cls.tag}")
        fields = {
            name: DType.of(value) if types[name] == "DType" else value for name, value in options.items()
        }
        for name, value in fields.items():
            if type(value).__name__ != types[name]:
                raise ValueError(f"needs the option '{name}' to be of the type {types[name]}")
        spans = map(Span, (*writes, *reads), extents)
        fields |= zip(cls._names("Output") + cls._names("Input"), spans, strict=True)
        return cls(**fields, **dict(zip(cls._names("Integer"), integers, strict=True)))

    def mapped(self, function: Callable[[Any], Any]) -> Self:
        """With `function` of each operand in its place."""
        mapped = object.__new__(type(self))  # Calls use this, and a frozen class's `__init__` is slow.
        fields = vars(mapped)
        fields.update(vars(self))
        for name in self._names("Output") + self._names("Input"):
            span = fields[name]
            fields[name] = Span(function(span.address), function(span.nbytes))
        for name in self._names("Integer"):
            fields[name] = function(fields[name])
        return mapped
