"""Rules for resizing, one dimension at a time. PyTorch's decompositions cover the other kinds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.definition.op import replaced
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import Call, Unsupported, rule


def _factors(rank: int, given: Sequence[Any]) -> Sequence[float | None]:
    """They come one by one, or as an optional list."""
    return given[0] if given and isinstance(given[0], Sequence) else [*given, *[None] * rank][:rank]


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def nearest(call: Call, x: Array, _counts: Any, *factors: Any) -> Any:
    """Only where it is a view: each size grows by a power of two, whose inverse eager has exactly."""
    for dim, factor in enumerate(_factors(x.rank - 2, factors), 2):
        size, count = x.shape[dim], call.shape[dim]
        times = next((n for n in (1, 2, 4, 8, 16) if size * n == count and factor in (None, n)), None)
        if times is None:
            return NotImplemented
        x = x.unsqueeze(dim + 1).broadcast(replaced(x.shape, dim, size, times))
        x = x.reshape(*x.shape[:dim], count, *x.shape[dim + 2 :])
    return x


@rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def linear(call: Call, x: Array, _counts: Any, aligns_corners: bool, *factors: Any) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    x, builder = call.widened(x), call.builder
    for dim, factor in reversed(list(enumerate(_factors(x.rank - 2, factors), 2))):
        size, count = x.shape[dim], call.shape[dim]
        if size == count:
            continue
        steps, scale = builder.iota([count], 0, x.dtype), _scale(x, size, count, factor, aligns_corners)
        source = scale * steps if aligns_corners else (scale * (steps + 0.5) - 0.5).maximum(0)
        source = builder.where(builder.full((), size - count).eq(0), steps, source)
        first = source.cast("int64").minimum(size - 1)
        share = (source - first).minimum(1).reshape(count, *[1] * (x.rank - dim - 1))
        x = x.gather(first, dim=dim) * (1 - share) + x.gather((first + 1).minimum(size - 1), dim=dim) * share
    return x.cast(call.dtype)


@rule("upsample_bicubic2d")
def bicubic(call: Call, x: Array, _counts: Any, aligns_corners: bool, *factors: Any) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    x = call.widened(x)
    for dim, factor in reversed(list(enumerate(_factors(2, factors), 2))):
        size, count, trailing = x.shape[dim], call.shape[dim], [1] * (x.rank - dim - 1)
        steps = call.builder.iota([count], 0, x.dtype)
        scale = _scale(x, size, count, factor, aligns_corners)
        source = scale * steps if aligns_corners else scale * (steps + 0.5) - 0.5
        first = source.floor().cast("int64").minimum(size - 1)
        share = (source - first).minimum(1).reshape(count, *trailing)
        taps = [
            x.gather((first + offset).maximum(0).minimum(size - 1), dim=dim)
            * _cubic(abs(share - offset), -0.75)
            for offset in (-1, 0, 1, 2)
        ]
        x = functools.reduce(operator.add, taps)
    return x.cast(call.dtype)


def _scale(x: Array, size: Size, count: Size, factor: float | None, aligns_corners: bool) -> Array:
    """The distance in the input between two elements of the result."""
    if factor and not aligns_corners:
        return x.builder.full((), 1 / factor, x.dtype)
    above, below = _ratio(size, count, aligns_corners)
    return x.builder.full((), above, x.dtype) / below


def _ratio(size: Size, count: Size, aligns_corners: bool) -> tuple[Size, Size]:
    if aligns_corners:
        return (size - 1) * sizes.minimum(count - 1, 1), sizes.maximum(count - 1, 1)
    return size, sizes.maximum(count, 1)


def _triangle(distance: Array) -> Array:
    return (1 - distance).maximum(0)


def _cubic(distance: Array, a: float = -0.5) -> Array:
    """Keys's filter. The default is Pillow's, which eager uses for antialiasing."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return distance.builder.where(distance < 1, near, distance.builder.where(distance < 2, far, 0))


def _filtered(
    weigh: Callable[[Array], Array],
    radius: int,
    call: Call,
    x: Array,
    _counts: Sequence[Size],
    aligns_corners: bool,
    *factors: float | None,
) -> Array:
    if not x.dtype.is_float:
        raise Unsupported("is supported only for floating-point images; convert with .float()")
    x, builder = call.widened(x), call.builder
    for dim, factor in reversed(list(enumerate(factors, 2))):
        size, count, trailing = x.shape[dim], call.shape[dim], [1] * (x.rank - dim - 1)
        if size == count:
            continue
        scale = _scale(x, size, count, factor, aligns_corners)
        most = (
            math.ceil(1 / factor)
            if factor and not aligns_corners
            else sizes.ceildiv(*_ratio(size, count, aligns_corners))
        )
        # When shrinking, the filter stretches to cover all of the input.
        stretch, centre = scale.maximum(1), scale * (builder.iota([count, 1, *trailing], 0, x.dtype) + 0.5)
        first = (centre - radius * stretch + 0.5).cast("int64").maximum(0)
        end = (centre + radius * stretch + 0.5).cast("int64").minimum(size)
        places = first + builder.iota([2 * radius * sizes.maximum(most, 1) + 1, *trailing])
        weights = builder.where(places < end, weigh(abs((places - centre + 0.5) / stretch)), 0)
        taps = x.gather(places.minimum(end - 1).maximum(0).reshape(places.shape[:2]), dim=dim)
        x = builder.where(places < end, taps * (weights / weights.sum(1, keepdim=True)), 0).sum(dim + 1)
    return x.cast(call.dtype)


rule("_upsample_bilinear2d_aa.default")(functools.partial(_filtered, _triangle, 1))
rule("_upsample_bicubic2d_aa.default")(functools.partial(_filtered, _cubic, 2))
