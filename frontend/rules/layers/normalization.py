"""Rules for softmax and the norms. For 16-bit types they compute in float32 and round once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.math.reductions import moments
from devir.frontend.rules.registry import Call, Unsupported, reduced_dims, rule


@rule("softmax.int", "_softmax", "special_softmax")
def softmax(call: Call, x: Array, dim: int, *_: Any) -> Array:
    return x.cast(call.dtype).reshape(x.shape or [1]).softmax(dim).reshape(x.shape)


@rule("_safe_softmax")
def safe_softmax(call: Call, x: Array, dim: int) -> Array:
    is_hidden = x.eq(-math.inf).amin(reduced_dims(x, dim), keepdim=True, allow_empty=True)
    return call.builder.where(is_hidden, 0, softmax(call, x, dim))


@rule("log_softmax.int", "_log_softmax", "special_log_softmax")
def log_softmax(call: Call, x: Array, dim: int, *_: Any) -> Array:
    wide, dims = call.widened(x), reduced_dims(x, dim)
    shifted = wide - wide.amax(dims, keepdim=True, allow_empty=True)
    return (shifted - shifted.exp().sum(dims, keepdim=True).log()).cast(call.dtype)


def _affine(call: Call, x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight.cast(x.dtype)
    return (x if bias is None else x + bias.cast(x.dtype)).cast(call.dtype)


def _rescaled(call: Call, x: Array, mean: Array, factor: Array, weight: Any, bias: Any) -> Array:
    """`(x - mean) * factor` and the affine step. Like eager, it takes one scale and one shift a channel."""
    weight, bias = _by_channel(x, weight, bias)
    scale = factor if weight is None else factor * weight.cast(x.dtype)
    shift = -(mean * scale) if bias is None else bias.cast(x.dtype) - mean * scale
    return (x * scale + shift).cast(call.dtype)


def _by_channel(x: Array, *parameters: Array | None) -> list[Any]:
    return [None if each is None else each.reshape(each.shape + (1,) * (x.rank - 2)) for each in parameters]


def _statistics(call: Call, x: Array, dims: Sequence[int], eps: float) -> list[Array]:
    """The mean and the inverse deviation, which ATen's native norms also return."""
    variance, mean = moments(x, dims)
    found = zip((mean, (variance + eps).rsqrt()), call.result[1:], strict=True)
    return [each.reshape(wanted.shape).cast(wanted.dtype) for each, wanted in found]


@rule("layer_norm")
def layer_norm(
    call: Call, x: Array, shape: Sequence[Size], weight: Array | None, bias: Array | None, eps: float, *_: Any
) -> Array:
    return _affine(call, call.widened(x).layer_norm(range(-len(shape), 0), eps), weight, bias)


@rule("native_layer_norm")
def native_layer_norm(
    call: Call, x: Array, shape: Sequence[Size], weight: Any, bias: Any, eps: float
) -> list[Array]:
    return [layer_norm(call, x, shape, weight, bias, eps), *_statistics(call, x, range(-len(shape), 0), eps)]


@rule("rms_norm")
def rms_norm(call: Call, x: Array, shape: Sequence[Size], weight: Array | None, eps: float | None) -> Array:
    wide = call.widened(x)
    eps = float(np.finfo(wide.dtype.numpy).eps) if eps is None else eps
    mean_square = (wide * wide).mean(range(-len(shape), 0), keepdim=True)
    return _affine(call, wide * (mean_square + eps).rsqrt(), weight, None)


def _in_groups(x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, sizes.floordiv(x.shape[1], groups) * sizes.product(x.shape[2:]))


@rule("group_norm")
def group_norm(call: Call, x: Array, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Array:
    wide, places = call.widened(x), range(2, x.rank)

    def group_mean(values: Array) -> Array:
        # Summing each channel first leaves the large tensor in whichever layout it has.
        by_channel = values.sum(places, keepdim=True)
        grouped = _in_groups(by_channel, groups)
        total = grouped.sum(2, keepdim=True).broadcast(grouped.shape).reshape(by_channel.shape)
        return total / (grouped.shape[2] * sizes.product(x.shape[2:]))

    mean = group_mean(wide)
    centred = wide - mean
    return _rescaled(call, wide, mean, (group_mean(centred * centred) + eps).rsqrt(), weight, bias)


@rule("native_group_norm")
def native_group_norm(call: Call, x: Array, weight: Any, bias: Any, *rest: Any) -> list[Array]:
    *_, groups, eps = rest
    return [
        group_norm(call, x, groups, weight, bias, eps),
        *_statistics(call, _in_groups(x, groups), [2], eps),
    ]


def _channel_norm(call: Call, dims: Sequence[int], x: Array, *arguments: Any) -> Array:
    """Normalizes by the running statistics or, if the op measures its own, over `dims`."""
    weight, bias, mean, variance, measures, _momentum, eps, *_ = arguments
    wide = call.widened(x)
    if not measures:
        mean, variance = _by_channel(x, mean.cast(wide.dtype), variance.cast(wide.dtype))
        return _rescaled(call, wide, mean, (variance + eps).rsqrt(), weight, bias)
    if mean is not None or variance is not None:
        raise Unsupported("updates its running statistics, which a program cannot do; call model.eval()")
    return _affine(call, wide.layer_norm(dims, eps), *_by_channel(x, weight, bias))


@rule("batch_norm")
def batch_norm(call: Call, x: Array, *arguments: Any) -> Array:
    return _channel_norm(call, [0, *range(2, x.rank)], x, *arguments)


@rule("instance_norm")
def instance_norm(call: Call, x: Array, *arguments: Any) -> Array:
    return _channel_norm(call, range(2, x.rank), x, *arguments)


@rule("native_batch_norm")
def native_batch_norm(call: Call, x: Array, *arguments: Any) -> list[Array]:
    *_, measures, _momentum, eps = arguments
    normal = batch_norm(call, x, *arguments)
    if measures:
        return [normal, *_statistics(call, x, [0, *range(2, x.rank)], eps)]
    return [normal, *(call.builder.full(unused.shape, 0, unused.dtype) for unused in call.result[1:])]


@rule("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(call: Call, x: Array, *arguments: Any) -> list[Array]:
    return native_batch_norm(call, x, *arguments[:4], False, *arguments[4:])
