"""The import rules, a family to a file."""

from devir.frontend.rules.data import bits, creation, indexing, scatter, views
from devir.frontend.rules.layers import bags, convolution, normalization, resampling, windows
from devir.frontend.rules.math import linear, ordering, pointwise, quantized, reductions, solvers, special

__all__ = [
    "bags",
    "bits",
    "convolution",
    "creation",
    "indexing",
    "linear",
    "normalization",
    "ordering",
    "pointwise",
    "quantized",
    "reductions",
    "resampling",
    "scatter",
    "solvers",
    "special",
    "views",
    "windows",
]
