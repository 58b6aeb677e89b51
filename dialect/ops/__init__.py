"""The op declarations, a family to a file."""

from devir.dialect.ops import (
    attention,
    convolution,
    creation,
    indexing,
    internal,
    linear,
    normalization,
    ordering,
    reductions,
    views,
)
from devir.dialect.ops.pointwise import arithmetic, conditions, conversions, functions
from devir.dialect.ops.quantized import packed, weights

__all__ = [
    "arithmetic",
    "attention",
    "conditions",
    "conversions",
    "convolution",
    "creation",
    "functions",
    "indexing",
    "internal",
    "linear",
    "normalization",
    "ordering",
    "packed",
    "reductions",
    "views",
    "weights",
]
