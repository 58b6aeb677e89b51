"""Importing this makes `devir` importable from a checkout in which it is not installed."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if importlib.util.find_spec("devir") is None:
    # `devir.runtime` is the folder beside `api`, so the root goes on the package's path.
    spec = importlib.util.spec_from_file_location(
        "devir", ROOT / "api" / "__init__.py", submodule_search_locations=[str(ROOT / "api"), str(ROOT)]
    )
    sys.modules["devir"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["devir"])
