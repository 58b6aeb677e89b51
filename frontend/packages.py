"""Tells the files of installed packages from the user's own."""

from __future__ import annotations

import functools
import sys
from pathlib import Path


@functools.cache
def is_in_package(file: str) -> bool:
    """Whether an installer put it there, in any environment or with `pip install --target`."""
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    folders = (folder for folder in sys.path if folder and path.is_relative_to(folder))
    return any(str(path.relative_to(folder)) in _installed_files(folder) for folder in folders)


@functools.cache
def _installed_files(folder: str) -> frozenset[str]:
    records = (record.read_text("utf-8") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0] for text in records for line in text.splitlines())
