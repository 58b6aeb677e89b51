"""Rules for scans and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.data.indexing import along
from devir.frontend.rules.registry import Call, rule


def _scan(combine: str, call: Call, x: Array, dim: int) -> Array:
    return x.cast(call.dtype).scan(dim, combine) if x.rank else x.cast(call.dtype)


def _running_extreme(combine: str, call: Call, x: Array, dim: int) -> tuple[Array, Array]:
    """With the last place that has had it."""
    if not x.rank:
        return x, call.builder.full((), 0)
    extreme = x.scan(dim, combine)
    places = call.builder.where(x.eq(extreme) | x.ne(x), call.builder.iota(x.shape, x.axis(dim)), 0)
    return extreme, places.scan(dim, "maximum")


rule("cumsum")(functools.partial(_scan, "add"))
rule("cumprod")(functools.partial(_scan, "mul"))
rule("logcumsumexp", "_logcumsumexp")(functools.partial(_scan, "logaddexp"))
rule("cummax")(functools.partial(_running_extreme, "maximum"))
rule("cummin")(functools.partial(_running_extreme, "minimum"))


def _ranked(x: Array, dim: int, descending: bool, start: Size = 0, count: Size | None = None) -> list[Array]:
    """The values and places of the elements from rank `start` on."""
    if not x.rank:
        return [x, x.builder.full((), 0)]
    places = x.argsort(dim, descending).narrow(dim, start, x.shape[dim] if count is None else count)
    return [x.gather(*along(dim, places)), places]


@rule("sort.default", "sort.stable")
def sort(call: Call, x: Array, *settings: Any) -> list[Array]:
    return _ranked(x, *settings[-2:])


@rule("topk")
def topk(call: Call, x: Array, count: Size, dim: int, largest: bool, _sorted: bool) -> list[Array]:
    return _ranked(x, dim, largest, 0, count)


@rule("kthvalue")
def kthvalue(call: Call, x: Array, rank: Size, dim: int, keepdim: bool) -> list[Array]:
    return [each.reshape(call.result[0].shape) for each in _ranked(x, dim, False, rank - 1, 1)]


@rule("median.dim")
def median_along(call: Call, x: Array, dim: int, keepdim: bool) -> list[Array]:
    """The lower of two middle elements, or the first NaN."""
    x = x.reshape(x.shape or [1])
    size = x.shape[dim]
    _, middle = _ranked(x, dim, False, (size - 1) // 2, 1)
    first_nan = call.builder.where(x.ne(x), call.builder.iota(x.shape, x.axis(dim)), size).amin(
        dim, keepdim=True
    )
    place = call.builder.where(first_nan < size, first_nan, middle)
    shape = call.result[0].shape if isinstance(call.result, tuple | list) else ()
    return [x.gather(*along(dim, place)).reshape(shape), place.reshape(shape)]


@rule("nanmedian.dim")
def nanmedian_along(call: Call, x: Array, dim: int, keepdim: bool) -> list[Array]:
    x = x.reshape(x.shape or [1])
    middle = (x.eq(x).sum(dim, keepdim=True) - 1).maximum(0) // 2
    shape = call.result[0].shape if isinstance(call.result, tuple | list) else ()
    return [each.gather(*along(dim, middle)).reshape(shape) for each in _ranked(x, dim, False)]


def _of_all(along_dim: Callable[..., list[Array]], call: Call, x: Array) -> Array:
    if x.type.numel == 0:
        return call.converted(math.nan)
    return along_dim(call, x.reshape(x.type.numel), 0, False)[0]


rule("median.default")(functools.partial(_of_all, median_along))
rule("nanmedian.default")(functools.partial(_of_all, nanmedian_along))


@rule("mode")
def mode(call: Call, x: Array, dim: int, keepdim: bool) -> list[Array]:
    """The least of the most frequent values, and the last place that has it."""
    values, places = _ranked(x.reshape(x.shape or [1]), dim, False)
    where, size = call.builder.where, values.shape[dim]
    at = call.builder.iota(values.shape, values.axis(dim))
    previous = values.gather(call.builder.iota([size]).maximum(1) - 1, dim=dim)
    run = at - where(values.ne(previous), at, 0).scan(dim, "maximum")
    best = where(run.eq(run.amax(dim, keepdim=True)), at, size).amin(dim, keepdim=True)
    return [each.gather(*along(dim, best)).reshape(call.result[0].shape) for each in (values, places)]
