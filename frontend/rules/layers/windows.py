"""Cutting a tensor into windows and adding windows up, and the rules for pooling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition.op import replaced
from devir.dialect.ops.reductions import Amax
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import Call, Unsupported, rule


def each_of(values: int | Sequence[Size], count: int) -> list[Any]:
    """One setting for each of `count` dimensions."""
    values = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in values):
        raise Unsupported("needs a window and strides that do not depend on dynamic sizes")
    return values * count if len(values) == 1 else values


def windows_of(x: Array, counts: Sequence[Size], fill: Operand, *settings: Sequence[int]) -> Array:
    """The last dimensions as `counts` windows, followed by the windows' own dimensions."""
    first = x.rank - len(counts)
    for dim, count, side, step, before, gap in reversed(
        list(zip(range(first, x.rank), counts, *settings, strict=True))
    ):
        # With ceil_mode, the last window may reach past the padding.
        after = (count - 1) * step + gap * (side - 1) + 1 - before - x.shape[dim]
        is_enough = sizes.at_most(after, before)
        x = x.pad(dim, before, before if is_enough else before + step - 1, fill).window(dim, side, step, gap)
        x = x.narrow(dim, 0, count)
    return _windows_last(x, first)


def overlap_added(windows: Array, extents: Sequence[Size], *settings: Sequence[int]) -> Array:
    """The transpose of `windows_of`: each of the last dimensions sums the windows that cover it."""
    first = windows.rank - 2 * len(extents)
    pairs = ((first + at, first + at + len(extents)) for at in range(len(extents)))
    x = windows.permute(*range(first), *(dim for pair in pairs for dim in pair))
    for dim, (extent, step, before, gap) in enumerate(zip(extents, *settings, strict=True), first):
        head, (count, side), tail = x.shape[:dim], x.shape[dim : dim + 2], x.shape[dim + 2 :]
        # A window is cut into blocks of `step` elements, and block n lands n windows further on.
        blocks = gap * (sizes.example(side) - 1) // step + 1
        x = x.unsqueeze(dim + 2).pad(dim + 2, 0, gap - 1).reshape(*head, count, side * gap, *tail)
        x = x.pad(dim + 1, 0, blocks * step - side * gap)
        shifted = (x.narrow(dim + 1, n * step, step).pad(dim, n, blocks - 1 - n) for n in range(blocks))
        length = (count + blocks - 1) * step
        x = functools.reduce(operator.add, shifted).reshape(*head, length, *tail)
        x = x.pad(dim, -before, extent + before - length)
    return x


def _windows_last(x: Array, first: int) -> Array:
    """From `first` on, `x` has pairs of dimensions: the windows, and each one's elements."""
    return x.permute(*range(first), *range(first, x.rank, 2), *range(first + 1, x.rank, 2))


def _settings(rank: int, side: Any, step: Any, padding: Any, gap: Any = 1) -> list[list[int]]:
    return [each_of(each, rank) for each in (side, step or side, padding, gap)]


def _max_pool(
    rank: int, call: Call, x: Array, side: Any, step: Any, padding: Any, gap: Any, _ceil: bool
) -> Any:
    has_indices = isinstance(call.result, Sequence)
    counts = (call.result[0] if has_indices else call.result).shape[-rank:]
    settings = _settings(rank, side, step, padding, gap)
    if not has_indices:
        return windows_of(x, counts, Amax(()).identity(x.dtype), *settings).amax(range(-rank, 0))
    return _peaks(rank, x, lambda y, fill: windows_of(y, counts, fill, *settings))


def _peaks(rank: int, x: Array, cut: Callable[[Array, Operand], Array]) -> tuple[Array, Array]:
    """Each window's greatest element, and its flat place in the pooled dimensions."""
    builder, inner, area = x.builder, range(-rank, 0), sizes.product(x.shape[-rank:])
    windows = cut(x, Amax(()).identity(x.dtype))
    places = cut(builder.iota([area]).reshape(x.shape[-rank:]), area)
    peak = windows.amax(inner)
    # Eager gives the first of equal numbers, but the last NaN.
    first = builder.where(windows.eq(peak.reshape(peak.shape + (1,) * rank)), places, area).amin(inner)
    last_nan = builder.where(windows.ne(windows), places, 0).amax(inner)
    return peak, builder.where(peak.ne(peak), last_nan, first)


def _average_pool(rank: int, call: Call, x: Array, side: Any, step: Any, padding: Any, *rest: Any) -> Array:
    settings, counts = _settings(rank, side, step, padding), call.shape[-rank:]
    total = windows_of(call.widened(x), counts, 0, *settings).sum(range(-rank, 0))
    area = _areas(x, counts, settings, *rest)
    return (total / area if x.dtype.is_float else total.trunc_divide(area)).cast(call.dtype)


def _average_pool_backward(rank: int, call: Call, y: Array, x: Array, *arguments: Any) -> Array:
    sides, *others = settings = _settings(rank, *arguments[:3])
    shares = call.widened(y) / _areas(x, y.shape[-rank:], settings, *arguments[3:])
    windows = shares.reshape(y.shape + (1,) * rank).broadcast(*y.shape, *sides)
    return overlap_added(windows, x.shape[-rank:], *others).cast(call.dtype)


def _areas(
    x: Array, counts: Sequence[Size], settings: Any, _ceil: bool, counts_padding: bool, divisor: Any = None
) -> Operand:
    """What each window's sum is divided by."""
    if divisor:
        return divisor
    area: Any = 1
    for at, (length, stride, margin, _) in enumerate(zip(*settings, strict=True), -len(counts)):
        size, reach = x.shape[at], margin if counts_padding else 0
        if reach == margin and sizes.at_most((counts[at] - 1) * stride + length, size + 2 * margin):
            area = area * length
        else:
            start = x.builder.iota([counts[at], *[1] * (-at - 1)]) * stride - margin
            area = area * ((start + length).minimum(size + reach) - start.maximum(-reach))
    return area


def _adaptive_places(call: Call, size: Size, count: Size) -> tuple[Array, Array, Array]:
    """A row of places for each window, long enough for any, and where each window starts and ends."""
    window = call.builder.iota([count, 1])
    start, end = window * size // count, ((window + 1) * size + (count - 1)) // count
    return start + call.builder.iota([sizes.ceildiv(size, count) + int(size % count != 0)]), start, end


def _adaptive_max_pool(rank: int, call: Call, x: Array, _counts: Any) -> tuple[Array, Array]:
    def cut(y: Array, _fill: Operand) -> Array:
        first = y.rank - rank
        for at, count in reversed(list(enumerate(call.result[0].shape[-rank:], first))):
            places, _, end = _adaptive_places(call, y.shape[at], count)
            y = y.gather(places.minimum(end - 1), dim=at)
        return _windows_last(y, first)

    return _peaks(rank, x, cut)


def _adaptive_average_pool(rank: int, call: Call, x: Array, counts: Any) -> Array:
    inner = range(x.rank - rank, x.rank)
    if all(count == 1 for count in call.shape[-rank:]):
        return x.mean(inner, keepdim=True)
    x = call.widened(x)
    for dim in inner:
        size, count = x.shape[dim], call.shape[dim]
        if size % count == 0:
            x = x.reshape(replaced(x.shape, dim, count, size // count)).mean(dim + 1)
            continue
        total, lengths = _adaptive_sums(call, x, dim, count)
        x = total / lengths
    return x.cast(call.dtype)


def _adaptive_sums(call: Call, x: Array, dim: int, count: Size) -> tuple[Array, Array]:
    """With the windows' lengths."""
    trailing = [1] * (x.rank - dim - 1)
    at, start, end = _adaptive_places(call, x.shape[dim], count)
    is_inside = (at < end).reshape(*at.shape, *trailing)
    total = call.builder.where(is_inside, x.gather(at.minimum(end - 1), dim=dim), 0).sum(dim + 1)
    return total, (end - start).reshape(count, *trailing)


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(call: Call, y: Array, x: Array) -> Array:
    y = call.widened(y)
    for dim, (size, count) in enumerate(zip(x.shape, y.shape, strict=True)):
        if size != count:
            trailing = [1] * (x.rank - dim - 1)
            _, start, end = _adaptive_places(call, size, count)
            y = y / (end - start).reshape(count, *trailing)
            # An element lies in the windows that would make it if the sizes were swapped.
            y, _ = _adaptive_sums(call, y, dim, size)
    return y.cast(call.dtype)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))
    rule(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(
        functools.partial(_adaptive_average_pool, _rank)
    )
