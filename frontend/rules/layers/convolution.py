"""Rules for convolution, its transpose and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.symbolic import sizes
from devir.dialect.types import Shape
from devir.frontend.rules.layers.windows import each_of, overlap_added, windows_of
from devir.frontend.rules.registry import Call, rule


def _transposed(x: Array, weight: Array, extents: Shape, groups: int, *settings: Sequence[int]) -> Array:
    """In the compute type. Each input element scales a window of weights, and the windows are added up."""
    stride, padding, dilation = settings
    (batch, inputs, *counts), (_, outputs, *sides) = x.shape, weight.shape
    rank, per_group = len(sides), inputs // groups
    if set(stride) == {1}:
        # That is a plain convolution by the weight turned around, which stores no windows.
        for at, dim in enumerate(range(2, x.rank)):
            reach = dilation[at] * (sides[at] - 1)
            x = x.pad(dim, reach - padding[at], extents[at] + padding[at] - counts[at])
        weight = weight.reshape(groups, per_group, outputs, *sides).transpose(1, 2)
        weight = weight.reshape(groups * outputs, per_group, *sides).flip(range(2, x.rank))
        return x.convolution(weight, 1, 0, dilation, groups, rounded=False)
    # As a convolution of side 1, this gets the layout that its neighbours have.
    taps = weight.reshape(groups, per_group, outputs, sizes.product(sides)).permute(0, 3, 2, 1)
    taps = taps.reshape(groups * sizes.product(sides) * outputs, per_group, *[1] * rank)
    windows = x.convolution(taps, groups=groups, rounded=False).reshape(
        batch, groups, *sides, outputs, *counts
    )
    windows = windows.permute(0, 1, *range(rank + 2, windows.rank), *range(2, rank + 2))
    added = overlap_added(windows, extents, stride, padding, dilation)
    return added.reshape(batch, groups * outputs, *extents)


@rule("convolution")
def convolution(call: Call, x: Array, weight: Array, bias: Array | None, *settings: Any) -> Array:
    *geometry, is_transposed, _extra, groups = settings
    rank = weight.rank - 2
    each_of(weight.shape[2:], rank)  # It refuses a window of a dynamic size.
    stride, padding, dilation = (each_of(each, rank) for each in geometry)
    if is_transposed:
        result = _transposed(x, weight, call.shape[2:], groups, stride, padding, dilation)
    else:
        result = x.convolution(weight, stride, padding, dilation, groups, rounded=bias is None)
    return (result if bias is None else result + bias.reshape(bias.shape + (1,) * rank)).cast(call.dtype)


@rule("conv1d.default", "conv2d.default", "conv3d.default")
def plain_convolution(call: Call, x: Array, weight: Array, bias: Any, *settings: Any) -> Array:
    stride, padding, dilation, groups = settings
    batch = x if x.rank == weight.rank else x.unsqueeze(0)
    result = convolution(call, batch, weight, bias, stride, padding, dilation, False, 0, groups)
    return result.reshape(result.shape[-x.rank :])


def _weight_gradient(x: Array, y: Array, shape: Shape, groups: int, *settings: Sequence[int]) -> Array:
    """For a plain convolution of `x`, whose result has the gradient `y`."""
    (outputs, inputs, *sides), (batch, _, *counts) = shape, y.shape
    places, taps = sizes.product(counts), sizes.product(sides)
    windows = windows_of(x, counts, 0, each_of(sides, len(sides)), *settings)
    windows = windows.reshape(batch, groups, inputs, places, taps).permute(1, 0, 3, 2, 4)
    y = y.transpose(0, 1).reshape(groups, outputs // groups, batch * places)
    return (y @ windows.reshape(groups, batch * places, inputs * taps)).reshape(shape)


@rule("convolution_backward")
def convolution_backward(call: Call, y: Array, x: Array, weight: Array, _bias: Any, *settings: Any) -> Any:
    *geometry, is_transposed, _extra, groups, _wanted = settings
    geometry = stride, padding, dilation = [each_of(each, weight.rank - 2) for each in geometry]
    if is_transposed:
        of_input = y.convolution(weight, stride, padding, dilation, groups)
        for dim in range(2, x.rank):
            of_input = of_input.narrow(dim, 0, x.shape[dim])
        of_weight = _weight_gradient(y, x, weight.shape, groups, *geometry)
    else:
        of_input = _transposed(y, weight, x.shape[2:], groups, *geometry).cast(x.dtype)
        of_weight = _weight_gradient(x, y, weight.shape, groups, *geometry)
    return of_input, of_weight, y.sum([0, *range(2, y.rank)])
