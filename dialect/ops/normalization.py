"""Ops that scale each row by statistics of that row. Each fuses into one kernel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Composite, Constraints, checked_dim, checked_dims, require_float
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


class Softmax(Composite, name="softmax"):
    """`exp(x) / sum(exp(x))` along `dim`, without overflow."""

    dim: int

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        checked_dim(self.dim, x.rank)
        return require_float(x)

    def reference(self, result: TensorType, x: Data) -> Data:
        x = convert(x, DType.float64)
        powers = np.exp(x - x.max(self.dim, keepdims=True, initial=-np.inf))
        return powers / powers.sum(self.dim, keepdims=True)

    def decompose(self, x: Array) -> Array:
        wide = x.cast(x.dtype.compute)
        powers = (wide - wide.amax(self.dim, keepdim=True, allow_empty=True)).exp()
        return (powers * (1 / powers.sum(self.dim, keepdim=True))).cast(x.dtype)


class LayerNorm(Composite, name="layer_norm"):
    """`(x - mean) / sqrt(variance + eps)` over `dims`. A scale and a shift are ops of their own."""

    dims: tuple[int, ...]
    eps: float = 1e-5

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        checked_dims(self.dims, x.rank)
        return require_float(x)

    def reference(self, result: TensorType, x: Data) -> Data:
        x = convert(x, DType.float64)
        count = np.float64(math.prod(x.shape[dim] for dim in self.dims))
        centred = x - x.sum(self.dims, keepdims=True) / count
        return centred / np.sqrt(np.square(centred).sum(self.dims, keepdims=True) / count + self.eps)

    def decompose(self, x: Array) -> Array:
        wide = x.cast(x.dtype.compute)
        centred = wide - wide.mean(self.dims, keepdim=True)
        variance = (centred * centred).mean(self.dims, keepdim=True)
        return (centred * (variance + self.eps).rsqrt()).cast(x.dtype)
