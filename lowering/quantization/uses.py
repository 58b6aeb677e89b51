"""The ops whose weights can be narrowed, and what each of them becomes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data
from devir.dialect.graph import Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.ops.quantized.weights import Dequantize, QuantizedConvolution, QuantizedMatmul
from devir.runtime.dtypes import DType

# Shorter rows would be mostly scales and padding, so they get bfloat16 in place of integers.
MIN_DEPTH = 32
# A product with so many times more outputs than inputs gives the logits of a vocabulary.
VOCABULARY_RATIO = 12
# A convolution with so few channels in a group is depthwise. It has few weights, and does not gain.
DEPTHWISE_CHANNELS = 8


@dataclass(frozen=True)
class Use:
    """An op with its weight, which is the input at `position`."""

    builder: OpBuilder
    node: Node
    position: int
    key: str
    data: Data

    # Whether the other input holds floats, rather than positions.
    multiplies: ClassVar[bool] = True

    @property
    def origin(self) -> str:
        """The model's name for the weight, which its transpose has too."""
        return self.key.partition("#")[0]

    @property
    def rows(self) -> Data:
        """The weight, with the dimension that is cut into groups last."""
        return self.data

    @property
    def takes_integers(self) -> bool:
        return self.rows.shape[-1] >= MIN_DEPTH

    @property
    def is_sensitive(self) -> bool:
        """Whether 4 bits would cost too much accuracy."""
        return True

    def with_bfloat16(self, x: Array, weight: Array) -> Array:
        inputs = (x, weight) if self.position else (weight, x)
        return self.builder.emit(self.node.op, *inputs, dtype=DType.float32 if self.multiplies else None)

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat) -> Array:
        raise NotImplementedError


class _Product(Use):
    @property
    def rows(self) -> Data:
        return self.data.T if self.position else self.data

    @property
    def takes_integers(self) -> bool:
        return self.data.ndim == 2 and super().takes_integers

    @property
    def is_sensitive(self) -> bool:
        return len(self.rows) >= VOCABULARY_RATIO * self.rows.shape[-1]

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat) -> Array:
        op = QuantizedMatmul(form.bits, form.group, rounds_input=True)
        if self.position:
            return self.builder.emit(op, x, rows, dtype=DType.float32)
        return self.builder.emit(op, x.transpose(-1, -2), rows, dtype=DType.float32).transpose(-1, -2)


class _Convolution(Use):
    @property
    def rows(self) -> Data:
        return np.moveaxis(self.data, 1, -1)

    @property
    def op(self) -> Convolution:
        assert isinstance(self.node.op, Convolution)
        return self.node.op

    @property
    def takes_integers(self) -> bool:
        return self.op.groups == 1 and super().takes_integers

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat) -> Array:
        windows = self.op.stride, self.op.padding, self.op.dilation
        op = QuantizedConvolution(form.bits, form.group, form.wide_scales, True, *windows)
        return self.builder.emit(op, x, rows, dtype=DType.float32)


class _Table(Use):
    multiplies = False

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat) -> Array:
        op = Dequantize(form.bits, form.group, depth=self.data.shape[-1])
        return self.builder.emit(op, self.builder.emit(self.node.op, rows, x), dtype=self.node.type.dtype)


def use_of(builder: OpBuilder, node: Node) -> Use | None:
    op, graph = node.op, builder.graph
    kinds: dict[int, type[Use]] = {}
    if isinstance(op, Matmul):
        kinds = {1: _Product, 0: _Product}
    elif isinstance(op, Convolution):
        channels = graph.type_of(node.inputs[1]).extents[1]
        kinds = {} if op.groups > 1 and channels <= DEPTHWISE_CHANNELS else {1: _Convolution}
    elif isinstance(op, Gather) and op.dim == 0:
        kinds = {0: _Table}
    for position, kind in kinds.items():
        weight = graph.node(node.inputs[position])
        if weight and isinstance(weight.op, Weight) and weight.type.dtype.is_float and weight.type.rank > 1:
            data = builder.data_of(weight.result)
            if data is not None and data.size and all(isinstance(size, int) for size in weight.type.shape):
                return kind(builder, node, position, weight.op.key, data)
    return None
