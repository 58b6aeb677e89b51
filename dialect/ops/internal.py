"""Ops in the form that one kernel wants. Only lowering makes them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Constraints, Op
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.linear import Contraction, Matmul, require_rank, wide_matmul
from devir.dialect.ops.ordering import Argsort
from devir.dialect.ops.views import Slice
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType


class PackedMatmul(Contraction, name="packed_matmul"):
    """A matmul whose right input is cut into panels of columns, `[..., panels, k, width]`.

    The result has the first `columns` columns. A row of the left input lies in memory in `segments` equal
    pieces, as a convolution's windows do. The left input may have the right one's compute type.

    A third input, as a mixture of experts has, says which of the right input's matrices each of the left
    input's is multiplied by. Its elements must be in range.
    """

    internal, optional_input = True, True
    columns: Size
    segments: int = 1

    def infer(self, need: Constraints, a: TensorType, b: TensorType, *chosen: TensorType) -> TensorType:
        require_rank(b, 3)
        for index in chosen:
            if (b.rank, index.rank) != (4, 1):
                raise Invalid(f"needs a row of matrices and a row of indices, but has {b} and {index}")
            b = Gather().infer(need, b, index)
        *batch, panels, depth, width = b.shape
        if not isinstance(width, int):
            raise Invalid("needs panels of a static width")
        if self.segments < 1 or depth % self.segments != 0:
            raise Invalid(f"cannot cut rows of {depth} into {self.segments} segments")
        need.at_most(self.columns, panels * width, "it takes {} columns, but the panels hold {}")
        b = replace(b, dtype=a.dtype) if a.dtype is b.dtype.compute else b
        return Matmul().infer(need, a, b.with_shape(need.sizes((*batch, depth, self.columns))))

    def reference(self, result: TensorType, a: Data, b: Data, *chosen: Data) -> Data:
        b = b[chosen]
        *batch, panels, depth, width = b.shape
        whole = b.swapaxes(-3, -2).reshape(*batch, depth, panels * width)
        return wide_matmul(a, whole[..., : result.extents[-1]])


class PairedMatmul(PackedMatmul, name="paired_matmul"):
    """A `packed_matmul` of bfloat16, in whose panels each two rows are interleaved, for a dot product."""

    def infer(self, need: Constraints, a: TensorType, b: TensorType, *chosen: TensorType) -> TensorType:
        result = super().infer(need, a, b, *chosen)
        if {a.dtype, b.dtype} != {DType.bfloat16} or b.shape[-2] % (2 * self.segments) != 0:
            raise Invalid(f"needs bfloat16 inputs, and segments of an even length, but has {a} and {b}")
        return result

    def reference(self, result: TensorType, a: Data, b: Data, *chosen: Data) -> Data:
        pairs = b.reshape(*b.shape[:-2], b.shape[-2] // 2, b.shape[-1], 2)
        return super().reference(result, a, pairs.swapaxes(-1, -2).reshape(b.shape), *chosen)


class DepthwiseConvolution(Op, name="depthwise_convolution"):
    """A convolution of `[n, h, w, c]` in small groups, which keeps the number of channels.

    The windows are `[height, width, channels of a group, c]`. They and the result have the compute type.
    """

    internal = True
    arity = 2
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def infer(self, need: Constraints, x: TensorType, weight: TensorType) -> TensorType:
        is_static = all(isinstance(size, int) for size in weight.shape)
        if (x.rank, weight.rank, weight.dtype, is_static) != (4, 4, x.dtype.compute, True):
            raise Invalid(f"needs an input of rank 4 and static windows of rank 4, but has {x} and {weight}")
        *sides, group, channels = weight.extents
        direct = Convolution(self.stride, self.padding, self.dilation, channels // max(group, 1))
        channels_first = weight.with_shape(x.shape[at] for at in (0, 3, 1, 2))
        result = direct.infer(need, channels_first, weight.with_shape((channels, group, *sides)))
        return result.with_shape(result.shape[at] for at in (0, 2, 3, 1))

    def reference(self, result: TensorType, x: Data, weight: Data) -> Data:
        direct = Convolution(self.stride, self.padding, self.dilation, weight.shape[3] // weight.shape[2])
        return _channels_last(direct, result, x, weight.transpose(3, 2, 0, 1))


def _channels_last(op: Convolution, result: TensorType, x: Data, weight: Data) -> Data:
    channels_first = result.with_shape(result.shape[at] for at in (0, 3, 1, 2))
    return op.reference(channels_first, x.transpose(0, 3, 1, 2), weight).transpose(0, 2, 3, 1)


class WinogradConvolution(Op, name="winograd_convolution"):
    """A 3x3 convolution of `[n, h, w, c]` that gives `outputs` channels, also last.

    The weight is transformed for F(2x2, 3x3) and cut into panels of outputs: `[panels, 16, c, width]`.
    """

    internal = True
    arity = 2
    padding: tuple[int, ...]
    outputs: int

    def infer(self, need: Constraints, x: TensorType, weight: TensorType) -> TensorType:
        is_static = all(isinstance(size, int) for size in weight.shape)
        if (x.rank, weight.rank, weight.shape[1:2], is_static) != (4, 4, (16,), True):
            raise Invalid(
                f"needs an input of rank 4 and a static weight of 16 planes, but has {x} and {weight}"
            )
        need.at_most(self.outputs, weight.shape[0] * weight.shape[3], "it takes {} outputs of the panels' {}")
        direct = Convolution((1, 1), self.padding, (1, 1))
        kernel = weight.with_shape(need.sizes((self.outputs, weight.shape[2], 3, 3)))
        batch, outputs, *sides = direct.infer(
            need, x.with_shape(x.shape[at] for at in (0, 3, 1, 2)), kernel
        ).shape
        return x.with_shape((batch, *sides, outputs))

    def reference(self, result: TensorType, x: Data, weight: Data) -> Data:
        planes = convert(weight, DType.float64).transpose(1, 2, 0, 3).reshape(4, 4, x.shape[3], -1)
        undo = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]])
        kernel = np.einsum("ia,jb,abco->ocij", undo, undo, planes[..., : self.outputs])
        return _channels_last(Convolution((1, 1), self.padding, (1, 1)), result, x, kernel)


class PartialArgsort(Argsort, name="partial_argsort"):
    """The first `count` positions of an `argsort`."""

    internal = True
    count: int = 1

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        whole = super().infer(need, x)
        return Slice(self.dim, 0, self.count).infer(need, whole)

    def reference(self, result: TensorType, x: Data) -> Data:
        return super().reference(result, x).take(range(self.count), self.dim)
