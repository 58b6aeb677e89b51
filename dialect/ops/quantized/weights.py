"""The ops that read quantized weights, on any device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from devir.dialect.constants import Data
from devir.dialect.definition.access import Access, Index, Input
from devir.dialect.definition.op import Composite, Constraints, Element, Op, Point, Role, require_float
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.linear import Contraction, require_rank, wide_matmul
from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


class ReadsBlocks(Op):
    """Its last input is rows of blocks. Its first fields are those of their `BlockFormat`."""

    internal = True
    bits: int = 8
    group: int = 64
    wide_scales: bool = False

    @property
    def format(self) -> BlockFormat:
        return BlockFormat(self.bits, self.group, self.wide_scales)

    def dequantized(self, rows: Array, depth: Size, dtype: DType) -> Array:
        op = Dequantize(self.bits, self.group, self.wide_scales, sizes.example(depth))
        return rows.builder.emit(op, rows, dtype=dtype)


class Dequantize(ReadsBlocks, name="dequantize"):
    """The first `depth` elements of each row of blocks, in any floating-point dtype.

    A block is int32 words: `group` codes of `bits` bits, then a scale and an offset. It is never folded.
    """

    role, cost = Role.ELEMENTWISE, 4
    depth: int = 0

    def infer(self, need: Constraints, rows: TensorType) -> TensorType:
        self.format.check(rows, self.depth)
        return replace(rows, shape=(*rows.shape[:-1], self.depth), dtype=DType.float32)

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        return dtype.is_float

    def reference(self, result: TensorType, rows: Data) -> Data:
        return self.format.unpack(rows)[..., : self.depth]

    def reads(self, index: Index, rows: Input) -> list[Access]:
        form, block = self.format, sizes.floordiv(index[-1], self.group)
        code = sizes.floordiv(index[-1], 32 // self.bits) + block * (form.words - form.code_words)
        header = (block * form.words + word for word in range(form.code_words, form.words))
        return [rows.at((*index[:-1], word)) for word in (code, *header)]

    def coordinates_used(self, index: Index) -> list[Size]:
        return [index[-1]]

    def compute(self, at: Point, word: Element, *header: Element) -> Element:
        scale, offset = self.format.scale_and_offset(*header)
        code = self.format.code(word, at.integer(at.access.index[-1]).cast(DType.int32))
        return (code * scale + offset).cast(at.dtype)


class QuantizedContraction(ReadsBlocks, Contraction, Composite):
    """With `rounds_input`, a kernel may round its first input to 8 bits, in the weight's groups."""

    rounds_input: bool = False

    def _check(self, x: TensorType, rows: TensorType, depth: Size, rank: int) -> None:
        if require_float(x).dtype is DType.float64 or rows.rank != rank:
            raise Invalid(
                f"needs floats of up to 32 bits and a weight of rank {rank}, but has {x} and {rows}"
            )
        self.format.check(rows, depth)


class QuantizedMatmul(QuantizedContraction, name="quantized_matmul"):
    """`x @ dequantize(rows).mT`. With `rounds_input`, a kernel may round `x` to 8 bits, in groups.

    `rows` is one matrix, or else one for each matrix of an `x` of rank 3.
    """

    def infer(self, need: Constraints, x: TensorType, rows: TensorType) -> TensorType:
        require_rank(x, 2)
        is_batch = x.rank == 3 and rows.shape[:-2] == x.shape[:1]
        self._check(x, rows, x.shape[-1], 3 if is_batch else 2)
        return x.with_shape((*x.shape[:-1], rows.shape[-2]))

    def reference(self, result: TensorType, x: Data, rows: Data) -> Data:
        return wide_matmul(x, self.format.unpack(rows)[..., : x.shape[-1]].mT)

    def decompose(self, x: Array, rows: Array) -> Array:
        return x.matmul(self.dequantized(rows, x.shape[-1], x.dtype).transpose(-1, -2), rounded=False)


class QuantizedConvolution(QuantizedContraction, name="quantized_convolution"):
    """A `convolution` in one group, by the weight `[o, ..., words]`, whose rows are the channels of a tap."""

    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()

    @property
    def plain(self) -> Convolution:
        return Convolution(self.stride, self.padding, self.dilation)

    def infer(self, need: Constraints, x: TensorType, rows: TensorType) -> TensorType:
        require_rank(x, 3)
        self._check(x, rows, x.shape[1], x.rank)
        return self.plain.infer(need, x, x.with_shape((rows.shape[0], x.shape[1], *rows.shape[1:-1])))

    def reference(self, result: TensorType, x: Data, rows: Data) -> Data:
        return self.plain.reference(
            result, x, np.moveaxis(self.format.unpack(rows)[..., : x.shape[1]], -1, 1)
        )

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        return 2 * math.prod(result.extents) * inputs[0].extents[1] * math.prod(inputs[1].extents[1:-1])

    def decompose(self, x: Array, rows: Array) -> Array:
        weight = self.dequantized(rows, x.shape[1], x.dtype).permute(0, -1, *range(1, x.rank - 1))
        return x.builder.emit(self.plain, x, weight, dtype=x.dtype.compute)
