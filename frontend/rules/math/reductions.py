"""Rules for reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

from devir.dialect.builders.array import Array, Dims
from devir.dialect.symbolic import sizes
from devir.frontend.rules.registry import Call, reduced_dims, rule
from devir.runtime.dtypes import DType


def _reduction(method: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return method(x.cast(call.dtype), reduced_dims(x, dims), keepdim).cast(call.dtype)

    return reduce


rule("sum")(_reduction(Array.sum))
rule("prod")(_reduction(Array.prod))
rule("mean")(_reduction(Array.mean))
rule("amax", "max.default")(_reduction(Array.amax))
rule("amin", "min.default")(_reduction(Array.amin))


def _truth(method: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        dims = () if dims == [] else reduced_dims(x, dims)
        return method(x.cast(DType.bool), dims, keepdim, allow_empty=True).cast(call.dtype)

    return reduce


rule("any")(_truth(Array.amax))
rule("all")(_truth(Array.amin))


def _with_index(method: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    def reduce(call: Call, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        """The extreme, and the first place that has it or a NaN."""
        if not x.rank:
            return x, call.builder.full((), 0)
        extreme = method(x, dim, keepdim=True)
        found = x.eq(extreme) | x.ne(x) if x.dtype.is_float else x.eq(extreme)
        places = call.builder.where(found, call.builder.iota(x.shape, x.axis(dim)), x.shape[dim])
        index = places.amin(dim, keepdim)
        return extreme.reshape(index.shape), index

    return reduce


def _index_only(method: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(call: Call, x: Array, dim: int | None, keepdim: bool) -> Array:
        x = x.reshape(x.type.numel) if dim is None else x
        return _with_index(method)(call, x, dim or 0, keepdim)[1].reshape(call.shape)

    return reduce


rule("max.dim")(_with_index(Array.amax))
rule("min.dim")(_with_index(Array.amin))
rule("argmax")(_index_only(Array.amax))
rule("argmin")(_index_only(Array.amin))


@rule("_cdist_forward")
def distances(call: Call, a: Array, b: Array, p: float, *_: object) -> Array:
    return _norms(call, call.widened(a).unsqueeze(-2) - call.widened(b).unsqueeze(-3), p)


@rule("_pdist_forward")
def pairwise_distances(call: Call, x: Array, p: float) -> Array:
    """Pair number k, counted from the last, is in the row with t(t + 1) / 2 <= k < (t + 1)(t + 2) / 2."""
    last, back = x.shape[0] - 1, call.shape[0] - 1 - call.builder.iota(call.shape)
    row = (((8 * back + 1).cast(DType.float64).sqrt() - 1) / 2).cast(DType.int64)
    first, second = last - 1 - row, last - back + row * (row + 1) // 2
    return _norms(call, call.widened(x).gather(first) - call.widened(x).gather(second), p)


def _norms(call: Call, differences: Array, p: float) -> Array:
    gaps = abs(differences)
    if p == 0:
        return gaps.ne(0).sum(-1).cast(call.dtype)
    if p == math.inf:
        return gaps.amax(-1, allow_empty=True).maximum(0).cast(call.dtype)
    return ((gaps * gaps).sum(-1).sqrt() if p == 2 else (gaps**p).sum(-1) ** (1 / p)).cast(call.dtype)


def moments(x: Array, dims: Dims, correction: float = 0) -> tuple[Array, Array]:
    """The variance and the mean in the compute type, with `dims` kept."""
    wide = x.cast(x.dtype.compute)
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    count = x.builder.full((), sizes.product(x.shape[dim] for dim in x.axes(dims)), wide.dtype)
    return (centred * centred).sum(dims, keepdim=True) / (count - correction).maximum(0), mean


@rule("var_mean.correction")
def var_mean(call: Call, x: Array, dims: Dims, correction: float | None, keepdim: bool) -> list[Array]:
    found = moments(x, reduced_dims(x, dims), 1 if correction is None else correction)
    return [each.cast(call.dtype).reshape(call.result[0].shape) for each in found]


@rule("var.correction")
def var(call: Call, x: Array, dims: Dims, correction: float | None, keepdim: bool) -> Array:
    variance, _ = moments(x, reduced_dims(x, dims), 1 if correction is None else correction)
    return variance.cast(call.dtype).reshape(call.shape)
