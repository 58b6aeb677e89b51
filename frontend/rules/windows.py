"""Rules for convolution and pooling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from devir.dialect import sizes
from devir.dialect.array import Array, Operand
from devir.dialect.op import replaced
from devir.dialect.ops.reductions import Amax
from devir.dialect.sizes import Size
from devir.frontend.rules.registry import Call, Unsupported, rule


def _each(values: int | Sequence[Size], count: int) -> list[Any]:
    """One setting for each of `count` dimensions."""
    values = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in values):
        raise Unsupported("needs a window and strides that do not depend on dynamic sizes")
    return values * count if len(values) == 1 else values


@rule("convolution")
def convolution(
    call: Call,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
) -> Array:
    rank = weight.rank - 2
    stride, padding, dilation, extra = (_each(each, rank) for each in (stride, padding, dilation, extra))
    if is_transposed:
        # That is a plain convolution of the input spread out with zeros, by the weight turned around.
        inputs, outputs, *sides = weight.shape
        for at, dim in enumerate(range(2, x.rank)):
            spread = x.unsqueeze(dim + 1).pad(dim + 1, 0, stride[at] - 1)
            x = spread.reshape(replaced(x.shape, dim, x.shape[dim] * stride[at]))
            margin = dilation[at] * (sides[at] - 1) - padding[at]
            x = x.pad(dim, margin, margin + extra[at] - stride[at] + 1)
        weight = weight.reshape(groups, inputs // groups, outputs, *sides).transpose(1, 2)
        weight = weight.reshape(groups * outputs, inputs // groups, *sides).flip(range(2, x.rank))
        stride, padding = 1, 0
    result = x.convolution(weight, stride, padding, dilation, groups)
    return result if bias is None else result + bias.reshape(bias.shape + (1,) * rank)


@rule("conv1d.default", "conv2d.default", "conv3d.default")
def plain_convolution(call: Call, x: Array, weight: Array, bias: Any, *settings: Any) -> Array:
    stride, padding, dilation, groups = settings
    batch = x if x.rank == weight.rank else x.unsqueeze(0)
    result = convolution(call, batch, weight, bias, stride, padding, dilation, False, 0, groups)
    return result.reshape(result.shape[-x.rank :])


def _windows(x: Array, counts: Sequence[Size], fill: Operand, *settings: Sequence[int]) -> Array:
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


def _windows_last(x: Array, first: int) -> Array:
    """From `first` on, `x` has pairs of dimensions: the windows, and each one's elements."""
    return x.permute(*range(first), *range(first, x.rank, 2), *range(first + 1, x.rank, 2))


def _settings(rank: int, side: Any, step: Any, padding: Any, gap: Any = 1) -> list[list[int]]:
    return [_each(each, rank) for each in (side, step or side, padding, gap)]


def _max_pool(
    rank: int, call: Call, x: Array, side: Any, step: Any, padding: Any, gap: Any, _ceil: bool
) -> Any:
    has_indices = isinstance(call.result, Sequence)
    counts = (call.result[0] if has_indices else call.result).shape[-rank:]
    settings = _settings(rank, side, step, padding, gap)
    if not has_indices:
        return _windows(x, counts, Amax(()).identity(x.dtype), *settings).amax(range(-rank, 0))
    return _peaks(rank, x, lambda y, fill: _windows(y, counts, fill, *settings))


def _peaks(rank: int, x: Array, cut: Callable[[Array, Operand], Array]) -> tuple[Array, Array]:
    """Each window's greatest element, and its flat place in the pooled dimensions."""
    writer, inner, area = x.writer, range(-rank, 0), sizes.product(x.shape[-rank:])
    windows = cut(x, Amax(()).identity(x.dtype))
    places = cut(writer.iota([area]).reshape(x.shape[-rank:]), area)
    peak = windows.amax(inner)
    # Eager gives the first of equal numbers, but the last NaN.
    first = writer.where(windows.eq(peak.reshape(peak.shape + (1,) * rank)), places, area).amin(inner)
    last_nan = writer.where(windows.ne(windows), places, 0).amax(inner)
    return peak, writer.where(peak.ne(peak), last_nan, first)


def _average_pool(
    rank: int,
    call: Call,
    x: Array,
    side: Any,
    step: Any,
    padding: Any,
    _ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    settings, counts = _settings(rank, side, step, padding), call.shape[-rank:]
    total = _windows(call.widened(x), counts, 0, *settings).sum(range(-rank, 0))
    area: Any = divisor or 1
    for at, (length, stride, margin, _) in enumerate(zip(*settings, strict=True) if not divisor else ()):
        size, reach = x.shape[at - rank], margin if counts_padding else 0
        if reach == margin and sizes.at_most((counts[at] - 1) * stride + length, size + 2 * margin):
            area = area * length
        else:
            start = call.writer.iota([counts[at], *[1] * (rank - at - 1)]) * stride - margin
            area = area * ((start + length).minimum(size + reach) - start.maximum(-reach))
    return (total / area if x.dtype.is_float else total.trunc_divide(area)).cast(call.dtype)


def _adaptive_places(call: Call, size: Size, count: Size) -> tuple[Array, Array, Array]:
    """A row of places for each window, long enough for any, and where each window starts and ends."""
    window = call.writer.iota([count, 1])
    start, end = window * size // count, ((window + 1) * size + (count - 1)) // count
    return start + call.writer.iota([sizes.ceildiv(size, count) + int(size % count != 0)]), start, end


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
        trailing = [1] * (x.rank - dim - 1)
        at, start, end = _adaptive_places(call, size, count)
        is_inside = (at < end).reshape(*at.shape, *trailing)
        total = call.writer.where(is_inside, x.gather(at.minimum(end - 1), dim=dim), 0).sum(dim + 1)
        x = total / (end - start).reshape(count, *trailing)
    return x.cast(call.dtype)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(
        functools.partial(_adaptive_average_pool, _rank)
    )
