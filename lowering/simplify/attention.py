"""Finds attention that is written as two matmuls with a softmax between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import convert
from devir.dialect.graph import Node
from devir.dialect.ops.attention import ExplicitAttention, TwiceMaskedAttention
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.normalization import Softmax
from devir.dialect.ops.pointwise.arithmetic import Add, Div, Mul, Sub
from devir.dialect.ops.pointwise.conditions import Where
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Permute, Reshape, View
from devir.dialect.symbolic import sizes
from devir.dialect.types import Shape
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.simplify.algebra import fill_value
from devir.runtime.dtypes import DType

# The most ops between the two matmuls.
_MAX_STEPS = 32
# Beyond this, to scale before or after a product could decide whether it overflows.
_MAX_FACTOR = 2.0**20


@dataclass(frozen=True)
class _Step:
    """An op between the matmuls, whose input number `position` comes from the first."""

    node: Node
    position: int = 0


def as_attention(builder: OpBuilder, node: Node) -> Array | None:
    """The op that can replace `node`, if that is the second matmul. It is the last one made."""
    if not isinstance(node.op, Matmul) or not (path := _path(builder, node, 0, _MAX_STEPS)):
        return None
    (first, *steps), (probabilities, v) = path, inputs_of(builder, node)
    shape, dtype = probabilities.shape, node.type.dtype
    softmaxes = [at for at, step in enumerate(steps) if isinstance(step.node.op, Softmax)]
    if len(softmaxes) != 1 or first.node.type.shape[-2:] != shape[-2:] or v.dtype is not dtype:
        return None
    before, (softmax, *after) = steps[: softmaxes[0]], steps[softmaxes[0] :]
    is_plain = all(_keeps_values(step.node) for step in after)
    is_precise = all(step.node.type.dtype in (dtype, dtype.compute) for step in path)
    if not (is_plain and is_precise and _runs_along_rows(softmax.node, shape)):
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(x, dtype) for x in inputs_of(builder, first.node))
    scores = _Scores(builder, shape, q_scale * k_scale)
    if not (q.dtype is k.dtype is dtype and all(map(scores.take, before))):
        return None
    if len(scores.masks) > 2 or len(set(scores.fills)) > 1 or not _is_moderate(scores.scale):
        return None
    if (batch := first.node.type.shape[:-2]) != shape[:-2]:
        q, k = (x.broadcast(*batch, *x.shape[-2:]).reshape(*shape[:-2], *x.shape[-2:]) for x in (q, k))
    kind = TwiceMaskedAttention if len(scores.masks) == 2 else ExplicitAttention
    op = kind(scores.scale, fill=scores.fills[0] if scores.fills else -math.inf)
    return builder.emit(op, q, k.transpose(-1, -2), v, *scores.masks)


def _path(builder: OpBuilder, user: Node, position: int, room: int) -> list[_Step] | None:
    """The ops from a matmul to an input of `user`, on its device, whose results nothing else reads."""
    value = user.inputs[position]
    node = builder.graph.node(value)
    if node is None or not room or len(list(value.uses)) > 1:
        return None
    if {builder.graph.type_of(each).device for each in (value, *node.inputs)} != {user.type.device}:
        return None
    if isinstance(node.op, Matmul):
        return [_Step(node)]
    if _keeps_values(node) or isinstance(node.op, Softmax | Add | Sub | Mul | Div | Where):
        for at, x in enumerate(inputs_of(builder, node)):
            if x.type.numel == node.type.numel and (path := _path(builder, node, at, room - 1)):
                return [*path, _Step(node, at)]
    return None


def _keeps_values(node: Node) -> bool:
    """Whether it leaves the elements in their order, and at most rounds them."""
    if isinstance(node.op, Permute):
        moved = [dim for dim, size in zip(node.op.dims, node.type.shape, strict=True) if size != 1]
        return moved == sorted(moved)
    return isinstance(node.op, Cast | Reshape)


def _runs_along_rows(softmax: Node, shape: Shape) -> bool:
    assert isinstance(softmax.op, Softmax)
    length, *inner = softmax.type.shape[softmax.op.dim :]
    return length == shape[-1] and sizes.product(inner) == 1


@dataclass
class _Scores:
    """What the ops before the softmax have done so far. The masks broadcast to `shape`."""

    builder: OpBuilder
    shape: Shape
    scale: float
    masks: list[Array] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)

    def take(self, step: _Step) -> bool:
        """Whether attention can do this step too."""
        node, position = step.node, step.position
        inputs = inputs_of(self.builder, node)
        if not self._round(node.type.dtype):
            return False
        if isinstance(node.op, Where):
            fill = fill_value(self.builder, inputs[3 - position].value) if position else None
            if fill is None or not fill < math.inf:
                return False
            self.fills.append(_rounded(fill, node.type.dtype))
            return self._add_mask(inputs[0] if position == 1 else ~inputs[0], node)
        if isinstance(node.op, Add) or (isinstance(node.op, Sub) and position == 0):
            bias = inputs[1 - position].cast(node.type.dtype)
            is_exact = inputs[1 - position].dtype is not bias.dtype.compute or bias is inputs[1 - position]
            return is_exact and self._add_mask(bias if isinstance(node.op, Add) else -bias, node)
        if (factor := _factor(self.builder, node, position)) is not None:
            self.scale *= factor
            self.fills = [_rounded(fill * factor, node.type.dtype) for fill in self.fills]
            return len(self.fills) == len(self.masks) and (not self.fills or 0 < factor <= 1)
        return _keeps_values(node)

    def _add_mask(self, mask: Array, node: Node) -> bool:
        is_reshaped = node.type.shape != self.shape
        self.masks.append(mask.broadcast(node.type.shape).reshape(self.shape) if is_reshaped else mask)
        return True

    def _round(self, dtype: DType) -> bool:
        """A large mask absorbs a score as its sum is rounded, which decides a wholly masked row's result."""
        self.fills = [_rounded(fill, dtype) for fill in self.fills]
        if dtype is not dtype.compute:
            self.masks = [_narrowed(mask, dtype) for mask in self.masks]
        return all(mask.dtype.itemsize <= dtype.itemsize for mask in self.masks)


def _rounded(number: float, dtype: DType) -> float:
    return float(convert(np.asarray(number), dtype))


def _is_moderate(factor: float) -> bool:
    return 1 / _MAX_FACTOR <= abs(factor) <= _MAX_FACTOR


def _factor(builder: OpBuilder, node: Node, position: int) -> float | None:
    """The number by which `node` multiplies this input, if it does just that."""
    if not (isinstance(node.op, Mul) or (isinstance(node.op, Div) and position == 0)):
        return None
    number = fill_value(builder, node.inputs[1 - position])
    if number is None or not _is_moderate(number):
        return None
    return float(number) if isinstance(node.op, Mul) else 1 / number


def _narrowed(x: Array, dtype: DType) -> Array:
    """`x` in `dtype`, if it is a view of what was widened from that."""
    narrow, scale = _unscaled(x, dtype)
    return narrow if narrow.dtype is dtype and scale == 1 else x


def _unscaled(x: Array, dtype: DType, room: int = _MAX_STEPS) -> tuple[Array, float]:
    """A tensor and a number whose product is `x`. It looks through views, and casts from `dtype`."""
    builder, node = x.builder, x.builder.graph.node(x.value)
    inputs = inputs_of(builder, node) if node and room else []
    if node is None or {each.type.device for each in inputs} != {builder.device}:
        return x, 1.0
    if isinstance(node.op, View):
        source, scale = _unscaled(inputs[0], dtype, room - 1)
        return (x if source is inputs[0] else builder.emit(node.op, source)), scale
    if isinstance(node.op, Cast) and (inputs[0].dtype, x.dtype) == (dtype, dtype.compute):
        return inputs[0], 1.0
    for position, each in enumerate(inputs):
        if each.type == x.type and (factor := _factor(builder, node, position)) is not None:
            source, scale = _unscaled(each, dtype, room - 1)
            return source, scale * factor
    return x, 1.0
