"""The classes whose instances a saved program may hold."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, dataclass_transform

RECORDS: dict[str, Any] = {}

# Text that may hold source positions, as `file:line`. A file is saved without their folders.
Located = Annotated[str, "located"]

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def record(tag: str) -> Callable[[_Class], _Class]:
    """Makes a frozen dataclass that files know by `tag`. That and its fields' names never change."""

    def declare(cls: _Class) -> _Class:
        if tag in RECORDS:
            raise TypeError(f"{RECORDS[tag].__name__} has the tag {tag!r} already; choose another")
        RECORDS[tag] = dataclass(frozen=True)(cls)
        cls.tag = tag  # type: ignore[attr-defined]
        return cls

    return declare


def without_folders(text: str) -> str:
    """A source position's absolute path becomes its part inside a package, or else its last name."""

    def shortened(path: re.Match[str]) -> str:
        return path[0].rpartition("-packages/" if "-packages/" in path[0] else "/")[2]

    return re.sub(r"(?<![\w./~-])/.*?(?=:\d+\b(?!/))", shortened, text)
