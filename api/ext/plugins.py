"""Loads the Python modules that declare ops, passes and import rules outside devir."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import traceback
from pathlib import Path

from devir.runtime.errors import ArgumentError

ENTRY_POINT_GROUP = "devir.plugins"


@functools.cache
def load_entry_points() -> None:
    """Import the module that each installed package names in the entry-point group."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            raise ArgumentError(
                f"cannot load the plugin '{entry.value}': {_described(error)}; mend or uninstall {package}"
            ) from error


def load_file(file: str) -> None:
    """Import a file under its own name, once. As a script can, it can import the files beside it."""
    path = Path(file).resolve()
    if not path.is_file():
        raise ArgumentError(f"cannot load the plugin '{file}': there is no such file")
    if path.stem in sys.modules:
        if Path(getattr(sys.modules[path.stem], "__file__", None) or "").resolve() == path:
            return
        raise ArgumentError(f"the plugin '{file}' has the name of a module that is loaded; rename the file")
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    spec = importlib.util.spec_from_file_location(path.stem, path, loader=loader)
    assert spec is not None
    sys.path.append(str(path.parent))
    sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(sys.modules[path.stem])
    except Exception as error:
        del sys.modules[path.stem]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{file}:{lines[-1]}" if lines else file
        raise ArgumentError(f"cannot load the Python plugin '{where}': {_described(error)}") from error


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
