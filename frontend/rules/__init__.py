"""The import rules, a family to a file."""

from devir.frontend.rules import (
    bags,
    convolution,
    creation,
    indexing,
    linear,
    normalization,
    ordering,
    pointwise,
    reductions,
    resampling,
    scatter,
    solvers,
    special,
    views,
    windows,
)

__all__ = [
    "bags",
    "convolution",
    "creation",
    "indexing",
    "linear",
    "normalization",
    "ordering",
    "pointwise",
    "reductions",
    "resampling",
    "scatter",
    "solvers",
    "special",
    "views",
    "windows",
]
