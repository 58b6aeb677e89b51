"""The import rules, a family to a file."""

from devir.frontend.rules import (
    creation,
    indexing,
    linear,
    normalization,
    ordering,
    pointwise,
    reductions,
    scatter,
    views,
    windows,
)

__all__ = [
    "creation",
    "indexing",
    "linear",
    "normalization",
    "ordering",
    "pointwise",
    "reductions",
    "scatter",
    "views",
    "windows",
]
