"""Rules for resizing with antialiasing. PyTorch's decompositions cover the other kinds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from devir.dialect import sizes
from devir.dialect.array import Array
from devir.dialect.sizes import Size
from devir.frontend.rules.registry import Call, Unsupported, rule


def _triangle(distance: Array) -> Array:
    return (1 - distance).maximum(0)


def _cubic(distance: Array) -> Array:
    """Keys's filter with a = -0.5, as in Pillow."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return distance.writer.where(distance < 1, near, distance.writer.where(distance < 2, far, 0))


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
    x, writer = call.widened(x), call.writer
    for dim, factor in reversed(list(enumerate(factors, 2))):
        size, count, trailing = x.shape[dim], call.shape[dim], [1] * (x.rank - dim - 1)
        if size == count:
            continue
        if factor and not aligns_corners:
            scale, most = writer.full((), 1 / factor, x.dtype), math.ceil(1 / factor)
        else:
            above, below = size - aligns_corners, sizes.maximum(count - aligns_corners, 1)
            above = above * sizes.minimum(count - 1, 1) if aligns_corners else above
            scale, most = writer.full((), above, x.dtype) / below, sizes.ceildiv(above, below)  # type: ignore
        # When shrinking, the filter stretches to cover all of the input.
        stretch, centre = scale.maximum(1), scale * (writer.iota([count, 1, *trailing], 0, x.dtype) + 0.5)
        first = (centre - radius * stretch + 0.5).cast("int64").maximum(0)
        end = (centre + radius * stretch + 0.5).cast("int64").minimum(size)
        places = first + writer.iota([2 * radius * sizes.maximum(most, 1) + 1, *trailing])
        weights = writer.where(places < end, weigh(abs((places - centre + 0.5) / stretch)), 0)
        taps = x.gather(places.minimum(end - 1).maximum(0).reshape(places.shape[:2]), dim=dim)
        x = writer.where(places < end, taps * (weights / weights.sum(1, keepdim=True)), 0).sum(dim + 1)
    return x.cast(call.dtype)


rule("_upsample_bilinear2d_aa.default")(functools.partial(_filtered, _triangle, 1))
rule("_upsample_bicubic2d_aa.default")(functools.partial(_filtered, _cubic, 2))
