"""Rules for ops that rearrange, cut and join tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition.op import replaced
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import Call, reduced_dims, rule


@rule("alias", "alias_copy", "clone", "contiguous", "detach", "detach_copy", "lift_fresh", "lift_fresh_copy")
@rule("resolve_conj", "resolve_neg", "positive")
def identity(call: Call, x: Array) -> Array:
    return x


@rule("view.default", "view_copy.default", "reshape", "_unsafe_view", "_reshape_alias")
def reshape(call: Call, x: Array, shape: Sequence[Size], *_: Any) -> Array:
    # Export's own value for -1 stays right when another size is 0.
    return x.reshape(call.shape)


@rule("resize", "resize_as")
def resize(call: Call, x: Array, *_: Any) -> Array:
    """Eager leaves new elements undefined."""
    return x.reshape(x.type.numel).pad(0, 0, call.result.numel - x.type.numel).reshape(call.shape)


@rule("view_as", "reshape_as")
def reshape_as(call: Call, x: Array, other: Array) -> Array:
    return x.reshape(other.shape)


@rule("flatten.using_ints")
def flatten(call: Call, x: Array, first: int, last: int) -> Array:
    first, end = (x.axis(first), x.axis(last) + 1) if x.rank else (0, 0)
    return x.reshape(*x.shape[:first], sizes.product(x.shape[first:end]), *x.shape[end:])


@rule("unflatten.int")
def unflatten(call: Call, x: Array, *_: Any) -> Array:
    return x.reshape(call.shape)


@rule("unsqueeze", "unsqueeze_copy")
def unsqueeze(call: Call, x: Array, dim: int) -> Array:
    return x.unsqueeze(dim)


@rule("squeeze", "squeeze_copy")
def squeeze(call: Call, x: Array, dims: int | Sequence[int] | None = None) -> Array:
    chosen = () if dims == [] else reduced_dims(x, dims)
    for size in (x.shape[dim] for dim in chosen if not isinstance(x.shape[dim], int)):
        call.require(
            sizes.maximum(size - 1, 1 - size), f"size {size} cannot be 1, since squeeze would drop it"
        )
    return x.reshape([size for dim, size in enumerate(x.shape) if size != 1 or dim not in chosen])


@rule("expand", "expand_copy", "broadcast_to")
def expand(call: Call, x: Array, shape: Sequence[Size], *_: Any) -> Array:
    return x.broadcast([x.shape[dim] if size == -1 else size for dim, size in enumerate(shape, -len(shape))])


@rule("expand_as")
def expand_as(call: Call, x: Array, other: Array) -> Array:
    return x.broadcast(other.shape)


@rule("permute", "permute_copy")
def permute(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.permute(dims)


@rule("transpose.int", "transpose_copy.int", "swapaxes", "swapdims")
def transpose(call: Call, x: Array, a: int, b: int) -> Array:
    return x.transpose(a, b) if x.rank else x


@rule("t", "t_copy", "numpy_T")
def reverse_dims(call: Call, x: Array) -> Array:
    return x.T


@rule("flip")
def flip(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.flip(dims) if x.rank and dims else x


@rule("slice.Tensor", "slice_copy.Tensor")
def slice_(call: Call, x: Array, dim: int, start: Size | None, stop: Size | None, step: Size) -> Array:
    return x.slice(dim, start, stop, step) if isinstance(step, int) else NotImplemented


@rule("select.int", "select_copy.int")
def select(call: Call, x: Array, dim: int, at: Size | Array) -> Array:
    return x.gather(at.reshape(()), dim=dim, wrap=True) if isinstance(at, Array) else x.select(dim, at)


@rule("narrow.default", "narrow_copy")
def narrow(call: Call, x: Array, dim: int, start: Size, length: Size) -> Array:
    return x.narrow(dim, start + x.shape[dim] if sizes.at_most(start, -1) else start, length)


@rule("split", "split_copy", "split_with_sizes", "split_with_sizes_copy", "chunk")
@rule("unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
def split(call: Call, x: Array, how: Any, dim: int) -> list[Array]:
    lengths = [part.shape[dim] for part in call.result]
    return [
        x.narrow(dim, end - length, length)
        for length, end in zip(lengths, itertools.accumulate(lengths), strict=True)
    ]


@rule("unbind.int", "unbind_copy.int")
def unbind(call: Call, x: Array, dim: int) -> list[Array]:
    return [x.select(dim, at) for at in range(len(call.result))]


def joined(call: Call, parts: Sequence[Array], dim: int) -> Array:
    # A part of shape [0] may stand among parts of any rank.
    kept = [part.cast(call.dtype) for part in parts if part.shape != (0,) and part.shape[dim] != 0]
    return call.builder.concat(kept, dim) if kept else call.filled(call.shape, 0)


rule("cat.default", "concat.default", "concatenate.default")(joined)


@rule("stack")
def stack(call: Call, parts: Sequence[Array], dim: int) -> Array:
    return joined(call, [part.unsqueeze(dim) for part in parts], dim)


@rule("constant_pad_nd")
def constant_pad(call: Call, x: Array, amounts: Sequence[Size], value: Operand) -> Array:
    for dim, before, after in zip(itertools.count(-1, -1), amounts[::2], amounts[1::2]):
        x = x.pad(dim, before, after, value)
    return x


@rule("pad")
def pad(call: Call, x: Array, amounts: Sequence[Size], mode: str, value: Operand | None) -> Array:
    return (
        constant_pad(call, x, amounts, 0 if value is None else value)
        if mode == "constant"
        else NotImplemented
    )


@rule("roll")
def roll(call: Call, x: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    if not dims or not x.rank:
        return roll(call, x.reshape(x.type.numel), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        tail = 0 if size == 0 else sizes.minimum(sizes.maximum(shift % size, 0), size)
        if tail != 0:
            x = call.builder.concat([x.narrow(dim, size - tail, tail), x.narrow(dim, 0, size - tail)], dim)
    return x


def _repeated(x: Array, dim: int, count: Size, each_element: bool) -> Array:
    size = x.shape[dim]
    spread = x.unsqueeze(dim + each_element)
    spread = spread.broadcast(replaced(spread.shape, dim + each_element, count))
    return x if count == 1 else spread.reshape(replaced(x.shape, dim, size * count))


@rule("repeat")
def repeat(call: Call, x: Array, counts: Sequence[Size]) -> Array:
    x = x.reshape((1,) * (len(counts) - x.rank) + x.shape)
    for dim, count in enumerate(counts):
        x = _repeated(x, dim, count, each_element=False)
    return x


@rule("repeat_interleave.self_int")
def repeat_interleave(call: Call, x: Array, count: Size, dim: int | None, *_: Any) -> Array:
    x = x.reshape(x.type.numel) if dim is None or not x.rank else x
    return _repeated(x, x.axis(dim or 0), count, each_element=True)


@rule("slice_scatter")
def slice_scatter(
    call: Call, x: Array, new: Array, dim: int, start: Size | None, stop: Any, step: int
) -> Array:
    dim = x.axis(dim)
    size, first, count = (
        x.shape[dim],
        x.slice(dim, 0, 0 if start is None else start).shape[dim],
        new.shape[dim],
    )
    if count == 0:
        return x
    if step == 1:
        return joined(
            call, [x.narrow(dim, 0, first), new, x.narrow(dim, first + count, size - first - count)], dim
        )
    spread = _repeated(new.cast(x.dtype), dim, step, each_element=True)
    spread = constant_pad(call, spread.transpose(dim, -1), [first, size - first - count * step], 0)
    at = call.builder.iota([size]) - first
    chosen = (at >= 0) & (at < count * step) & (at % step).eq(0)
    return call.builder.where(chosen, spread, x.transpose(dim, -1)).transpose(dim, -1)


@rule("select_scatter")
def select_scatter(call: Call, x: Array, new: Array, dim: int, at: Size) -> Array:
    return slice_scatter(call, x, new.unsqueeze(x.axis(dim)), dim, at, None, 1)
