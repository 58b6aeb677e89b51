"""The import rules, a family to a file."""

from devir.frontend.rules import creation, indexing, linear, normalization, pointwise, reductions, views

__all__ = ["creation", "indexing", "linear", "normalization", "pointwise", "reductions", "views"]
