"""The ops whose weights can be narrowed, and what each of them becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.indexing import Gather
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.ops.quantized.weights import Dequantize, QuantizedConvolution, QuantizedMatmul
from devir.dialect.symbolic import sizes
from devir.lowering.simplify.experts import gather_of
from devir.runtime.dtypes import DType

# Shorter rows would be mostly scales and padding, so they get bfloat16 in place of integers.
MIN_DEPTH = 32
# A product with so many times more outputs than inputs gives the logits of a vocabulary, and one with so many
# times fewer gives those of a classifier or of a mixture's router.
LOGITS_RATIO = 12
# A convolution with so few channels in a group is depthwise. It has few weights, and does not gain.
DEPTHWISE_CHANNELS = 8


@dataclass(frozen=True)
class Use:
    """An op, whose input at `position` may be a weight."""

    builder: OpBuilder
    node: Node
    position: int

    # Whether the other input holds floats, rather than positions.
    multiplies: ClassVar[bool] = True
    # Whether scaling the other input's last dimension makes up for scaling the weight's columns.
    takes_column_scales: ClassVar[bool] = False
    # The dimension of the weight that is cut into groups.
    dim: ClassVar[int] = -1

    @property
    def weight(self) -> Array:
        return self.builder.wrap(self.node.inputs[self.position])

    @property
    def other(self) -> Array:
        return self.builder.wrap(self.node.inputs[1 - self.position])

    @property
    def depth(self) -> int:
        return self.weight.type.extents[self.dim]

    @property
    def takes_integers(self) -> bool:
        return self.depth >= MIN_DEPTH

    def is_sensitive(self, siblings: Sequence[Use]) -> bool:
        """Whether 4 bits would cost too much accuracy. `siblings` have its other input, and include it."""
        return True

    def rows(self, weight: Data) -> Data:
        return np.moveaxis(weight, self.dim, -1)

    def constant(self, data: Data, name: str) -> Array:
        """What is to stand for the weight, on its device."""
        with self.builder.on(self.weight.device):
            return self.builder.constant(data, name)

    def with_bfloat16(self, x: Array, weight: Array) -> Array:
        inputs = (x, weight) if self.position else (weight, x)
        return self.builder.emit(self.node.op, *inputs, dtype=DType.float32 if self.multiplies else None)

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        raise NotImplementedError


class _Product(Use):
    dim, takes_column_scales = -2, True

    @property
    def takes_integers(self) -> bool:
        return self.weight.rank == 2 and super().takes_integers

    def is_sensitive(self, siblings: Sequence[Use]) -> bool:
        """Logits are, and so are keys and values that several heads of queries share."""
        own, largest = self.weight.type.numel, max(sizes.example(use.weight.type.numel) for use in siblings)
        is_shared = len(siblings) >= 3 and sizes.at_most(2 * own, largest)
        fewer, more = sorted(self.weight.type.extents)
        return is_shared or LOGITS_RATIO * fewer <= more

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        op = QuantizedMatmul(form.bits, form.group, form.wide_scales, rounds_input)
        return self.builder.emit(op, x, rows, dtype=DType.float32)


class _LeftProduct(_Product):
    dim, takes_column_scales = -1, False

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        return super().with_blocks(x.transpose(-1, -2), rows, form, rounds_input).transpose(-1, -2)


class _Experts(_Product):
    """Its right input is gathered from the weight."""

    @property
    def gather(self) -> Node:
        node = gather_of(super().weight)
        assert node is not None
        return node

    @property
    def weight(self) -> Array:
        return self.builder.wrap(self.gather.inputs[0])

    @property
    def takes_integers(self) -> bool:
        return self.other.shape[:-2] == super().weight.shape[:1] and self.depth >= MIN_DEPTH

    def is_sensitive(self, siblings: Sequence[Use]) -> bool:
        return False

    def with_bfloat16(self, x: Array, weight: Array) -> Array:
        return super().with_bfloat16(x, self._chosen(weight))

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        return super().with_blocks(x, self._chosen(rows), form, rounds_input)

    def _chosen(self, matrices: Array) -> Array:
        with self.builder.on(self.gather.type.device):
            return self.builder.emit(self.gather.op, matrices, self.builder.wrap(self.gather.inputs[1]))


class _Convolution(Use):
    dim = 1

    @property
    def op(self) -> Convolution:
        assert isinstance(self.node.op, Convolution)
        return self.node.op

    @property
    def takes_integers(self) -> bool:
        return self.op.groups == 1 and super().takes_integers

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        windows = self.op.stride, self.op.padding, self.op.dilation
        op = QuantizedConvolution(form.bits, form.group, form.wide_scales, rounds_input, *windows)
        return self.builder.emit(op, x, rows, dtype=DType.float32)


class _Table(Use):
    multiplies = False

    def with_blocks(self, x: Array, rows: Array, form: BlockFormat, rounds_input: bool) -> Array:
        op = Dequantize(form.bits, form.group, form.wide_scales, self.depth)
        return self.builder.emit(op, self.builder.emit(self.node.op, rows, x), dtype=self.node.type.dtype)


def uses_of(builder: OpBuilder, node: Node) -> list[Use]:
    """One for each input that has the type of a weight."""
    op, uses = node.op, list[Use]()
    if isinstance(op, Matmul):
        right = _Experts if _are_experts(builder.wrap(node.inputs[1])) else _Product
        uses = [right(builder, node, 1), _LeftProduct(builder, node, 0)]
    elif isinstance(op, Convolution):
        is_depthwise = op.groups > 1 and sizes.at_most(
            builder.wrap(node.inputs[1]).shape[1], DEPTHWISE_CHANNELS
        )
        uses = [] if is_depthwise else [_Convolution(builder, node, 1)]
    elif isinstance(op, Gather) and op.dim == 0 and not _are_experts(builder.wrap(node.result)):
        # A table of small matrices, such as rotary angles, is no embedding and holds no experts.
        _, *entry = builder.wrap(node.inputs[0]).shape
        is_table = len(entry) == 1 or all(sizes.at_most(MIN_DEPTH, size) for size in entry)
        uses = [_Table(builder, node, 0)] if is_table else []
    return [use for use in uses if _could_be_weight(use.weight)]


def _are_experts(x: Array) -> bool:
    """Whether they are matrices gathered from a weight, which are only the right input of matmuls."""

    def is_right_input(use: ir.OpOperand) -> bool:
        user = (
            x.builder.graph.node(use.owner.results[0])
            if use.operand_number == 1 and use.owner.results
            else None
        )
        return user is not None and isinstance(user.op, Matmul)

    return gather_of(x) is not None and all(map(is_right_input, x.value.uses))


def _could_be_weight(x: Array) -> bool:
    return x.dtype.is_float and x.rank > 1 and all(isinstance(size, int) and size for size in x.shape)
