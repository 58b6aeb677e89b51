"""The op declarations, a family to a file."""

from devir.dialect.ops import (
    conditions,
    conversions,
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
    "conditions",
    "conversions",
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
