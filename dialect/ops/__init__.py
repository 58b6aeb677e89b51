"""The op declarations, a family to a file."""

from devir.dialect.ops import (
    convolution,
    creation,
    functions,
    indexing,
    linear,
    normalization,
    ordering,
    pointwise,
    reductions,
    views,
)

__all__ = [
    "convolution",
    "creation",
    "functions",
    "indexing",
    "linear",
    "normalization",
    "ordering",
    "pointwise",
    "reductions",
    "views",
]
