"""The `quantize` argument."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from devir.runtime.errors import ArgumentError

# What a submodule that is left alone is called in a pass's options and on the command line.
NONE = "none"
# From the widest to the narrowest.
PRECISIONS = (NONE, "bf16", "int8", "int4")


def parse_precisions(quantize: Any) -> dict[str, str]:
    """The precision for each submodule path. The whole model's path is empty."""
    if quantize is None:
        return {}
    if not isinstance(quantize, Mapping):
        return {"": _precision(quantize, "quantize", ", or a dict from submodule paths to those")}
    for path in quantize:
        if not isinstance(path, str):
            raise ArgumentError(
                f"quantize has the key {path!r}; use submodule paths, such as 'encoder.layer.0'"
            )
    return {path: _precision(name, f"quantize[{path!r}]") for path, name in quantize.items()}


def _precision(name: Any, what: str, further: str = "") -> str:
    if name is None:
        return NONE
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ArgumentError(f"{what}={name!r} is not valid; use 'bf16', 'int8', 'int4' or None{further}")
    return name
