"""The op declarations, a family to a file."""

from devir.dialect.ops import (
    creation,
    functions,
    indexing,
    linear,
    normalization,
    pointwise,
    reductions,
    views,
)

__all__ = ["creation", "functions", "indexing", "linear", "normalization", "pointwise", "reductions", "views"]
