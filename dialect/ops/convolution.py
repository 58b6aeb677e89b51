"""Convolution, which is a matmul over windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import (
    Composite,
    Constraints,
    common_dtype,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.linear import Contraction
from devir.dialect.ops.views import Pad, Relayout, Window
from devir.dialect.symbolic import sizes
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


class Convolution(Contraction, Composite, name="convolution"):
    """PyTorch's convolution, without a bias, of `[n, c, ...]` with the weight `[o, c / groups, ...]`.

    `stride`, `padding` and `dilation` have an entry for each further dimension. As with `matmul`, the
    result may have the compute type.
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def infer(self, need: Constraints, x: TensorType, weight: TensorType) -> TensorType:
        if not 2 < x.rank == weight.rank or {len(self.stride), len(self.padding), len(self.dilation)} != {
            x.rank - 2
        }:
            raise Invalid(
                f"needs inputs of one rank, 3 or more, and a stride, padding and dilation for each dimension "
                f"after the second, but has {x} and {weight}"
            )
        if common_dtype(x, weight) is DType.bool:
            raise Invalid("is not defined on bools; convert them with devir.cast")
        if self.groups < 1 or not all(isinstance(size, int) for size in weight.shape[2:]):
            raise Invalid("needs at least one group, and a window of a static size")
        need.same(
            x.shape[1], weight.shape[1] * self.groups, "the input's channels and those of the weight's groups"
        )
        need.same(weight.shape[0] % self.groups, 0, "the output channels that the groups leave over and 0")
        counts = []
        for dim, (pad, window) in enumerate(self._windows(weight, first=2), 2):
            counts.append(window.infer(need, pad.infer(need, x)).shape[dim])
        return x.with_shape((x.shape[0], weight.shape[0], *counts))

    def _windows(self, weight: TensorType, first: int) -> list[tuple[Pad, Window]]:
        sides = weight.with_shape(weight.shape[2:]).extents
        settings = zip(sides, self.stride, self.padding, self.dilation, strict=True)
        return [
            (Pad(dim, zeros, zeros), Window(dim, side, step, dilation))
            for dim, (side, step, zeros, dilation) in enumerate(settings, first)
        ]

    def windowed(self, x: Array, weight: TensorType, first: int, store: Callable[[Array], Array]) -> Array:
        """Pads the dimensions from `first` on, and after `store` splits each into windows and their taps."""
        steps = self._windows(weight, first)
        for pad, _ in steps:
            x = x.pad(pad.dim, pad.before, pad.after)
        x = store(x)
        for _, window in reversed(steps):
            x = x.builder.emit(window, x)
        return x

    def reference(self, result: TensorType, x: Data, weight: Data) -> Data:
        wide = DType.float64 if result.dtype.is_float else DType.int64
        x = np.pad(convert(x, wide), [(0, 0), (0, 0), *((zeros, zeros) for zeros in self.padding)])
        batch, outputs, *counts = result.extents
        x = x.reshape(batch, self.groups, weight.shape[1], *x.shape[2:])
        weight = convert(weight, wide).reshape(self.groups, outputs // self.groups, *weight.shape[1:])
        total = np.zeros((batch, *weight.shape[:2], *counts), wide.numpy)
        for tap in np.ndindex(weight.shape[3:]):
            settings = zip(tap, self.dilation, self.stride, counts, strict=True)
            region = [slice(at * gap, at * gap + count * step, step) for at, gap, step, count in settings]
            total += np.einsum("ngc...,goc->ngo...", x[:, :, :, *region], weight[(..., *tap)])
        return total.reshape(result.extents)

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        return 2 * math.prod(result.extents) * math.prod(inputs[1].extents[1:])

    def decompose(
        self,
        x: Array,
        weight: Array,
        multiply: Callable[[Array, Array], Array] = lambda a, b: a.matmul(b, rounded=False),
        store: Callable[[Array], Array] = lambda padded: padded,
    ) -> Array:
        """Works with the channels last, and gives the compute type.

        A back end may give its own GEMM, and store the padded input.
        """
        rank, groups = x.rank - 2, self.groups
        outputs, channels, *sides = weight.shape
        per_group = sizes.floordiv(outputs, groups)
        x = self.windowed(x.permute(0, *range(2, rank + 2), 1), weight.type, 1, store)
        x = x.reshape(*x.shape[:-1], groups, channels)
        places, taps = [0, *range(1, 2 * rank, 2)], list(range(2, 2 * rank + 1, 2))
        place_shape = [x.shape[dim] for dim in places]
        weight = weight.reshape(groups, per_group, channels, *sides)
        if channels == 1 and groups > 1:
            # Depthwise: too little is shared between outputs for a matmul to gain.
            x = x.permute(*places, *taps, -2, -1).cast(x.dtype.compute)
            weight = weight.reshape(groups, per_group, *sides).permute(*range(2, rank + 2), 0, 1)
            product = (x * weight.cast(x.dtype)).sum(range(rank + 1, 2 * rank + 1)).cast(x.dtype)
        else:
            batch, depth = [groups] if groups > 1 else [], sizes.product(sides) * channels
            x = x.permute(-2, *places, *taps, -1).reshape(*batch, sizes.product(place_shape), depth)
            weight = weight.permute(0, *range(3, rank + 3), 2, 1).reshape(*batch, depth, per_group)
            product = multiply(x, weight)
            product = product.transpose(0, 1) if batch else product
        to_channels_first = Relayout((0, rank + 1, *range(1, rank + 1)))
        return x.builder.emit(to_channels_first, product.reshape(*place_shape, outputs))
