"""Decides where each op runs, and which copies that takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devir.lowering.placement.phase import placement_passes

__all__ = ["placement_passes"]


def __getattr__(name: str) -> Any:
    # The phase imports the passes, which import the rest of this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from devir.lowering.placement.phase import placement_passes

    return placement_passes
