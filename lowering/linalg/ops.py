"""Converts one op. Most need no code here, since they say what they read and how an element is computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from devir.dialect.definition.access import Access, Index, Lookup, broadcast_index, loops_of
from devir.dialect.definition.op import Role, replaced
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.creation import Copy
from devir.dialect.ops.indexing import OUT_OF_RANGE, Scatter
from devir.dialect.ops.linear import Matmul
from devir.dialect.ops.ordering import Argsort, Scan
from devir.dialect.ops.pointwise.arithmetic import combiner
from devir.dialect.ops.views import Reshape
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.dialect.types import TensorType
from devir.lowering.codegen.value import Value
from devir.lowering.linalg.body import Body
from devir.lowering.linalg.tensors import TensorBuilder, tensor_type, whole
from devir.runtime.dtypes import DType

SOURCE_DEVICE = "placement.source"


def convert(builder: TensorBuilder, node: Node) -> ir.Value:
    conversion = _BY_CLASS.get(type(node.op)) or _BY_ROLE.get(node.op.role)
    if conversion is None:
        remedy = "convert the IR as it is before --prepare-layouts"
        raise CompileError.at(
            node.location, f"'{node.op.full_name}' op cannot be converted to linalg; {remedy}"
        )
    return conversion(builder, node, node.op, *map(builder.graph.type_of, node.inputs))


@dataclass
class _Point:
    """What an op's `compute` is given."""

    body: Body
    node: Node
    access: Access
    reads: Sequence[Access]
    inputs: Sequence[TensorType]
    dtype: DType

    def integer(self, size: Size) -> Value:
        return self.body.size(size)

    def scalar(self) -> Value:
        return self.body.wrap(self.body.values[self.node.inputs[0]], self.inputs[0].dtype).cast(self.dtype)

    def fail(self, failed: Value, message: str) -> None:
        self.body.fault(failed, message)


def _elementwise(builder: TensorBuilder, node: Node, op: Any, *inputs: TensorType) -> ir.Value:
    shape, dtype = node.type.shape, node.type.dtype
    access = Access(node.result, whole("i", shape))
    reads = builder.graph.reads(node, access)

    def compute(body: Body, _: ir.Value, *elements: Value) -> Value:
        return op.compute(_Point(body, node, access, reads, inputs, dtype), *elements)

    return builder.generic(builder.empty(shape, dtype), access.index, reads, compute)


def _folded(
    builder: TensorBuilder,
    result: TensorType,
    reads: Sequence[Access],
    reduced: Sequence[Counter],
    identity: float,
    combine: Callable[..., Value],
) -> ir.Value:
    """Accumulates in the compute type, and rounds once. `reads` are those of the element `whole("i")`."""
    wide = result.dtype.compute

    def compute(body: Body, total: ir.Value, *elements: Value) -> Value:
        return combine(body.wrap(total, wide), *(element.cast(wide) for element in elements))

    start = builder.filled(result.shape, builder.top.constant(identity, wide))
    total = builder.generic(start, whole("i", result.shape), reads, compute, reduced)
    return builder.converted(total, result.shape, wide, result.dtype)


def _reduction(builder: TensorBuilder, node: Node, op: Any, x: TensorType) -> ir.Value:
    reads = builder.graph.reads(node, Access(node.result, whole("i", node.type.shape)))
    reduced = loops_of(op.reduced_index(x))
    return _folded(builder, node.type, reads, reduced, op.identity(node.type.dtype), op.combine.element)


def _matmul(builder: TensorBuilder, node: Node, op: Matmul, a: TensorType, b: TensorType) -> ir.Value:
    *batch, row, column = whole("i", node.type.shape)
    k = Counter("k", a.shape[-1])
    reads = [
        Access(value, (*broadcast_index(tuple(batch), x.shape[:-2]), *last))
        for value, x, last in zip(node.inputs, (a, b), ((row, k.expr), (k.expr, column)), strict=True)
    ]
    return _folded(builder, node.type, reads, [k], 0, lambda total, left, right: total + left * right)


def _reshape(builder: TensorBuilder, node: Node, op: Reshape, x: TensorType) -> ir.Value:
    shape, top = node.type.shape, builder.top
    if not shape or not x.rank:
        return _elementwise(builder, node, op, x)
    listed = ir.RankedTensorType.get([len(shape)], ir.IndexType.get())
    lengths = ir.Operation.create("tensor.from_elements", [listed], list(map(top.index, shape))).result
    return builder.create(
        "tensor.reshape", tensor_type(shape, x.dtype), [top.values[node.inputs[0]], lengths]
    )


def _copy(builder: TensorBuilder, node: Node, op: Copy, x: TensorType) -> ir.Value:
    source = builder.top.values[node.inputs[0]]
    copy = builder.moved("linalg.copy", source, builder.empty(node.type.shape, x.dtype))
    if x.device is not None:
        copy.owner.attributes[SOURCE_DEVICE] = ir.StringAttr.get(str(x.device))
    return copy


def _scan(builder: TensorBuilder, node: Node, op: Scan, x: TensorType) -> ir.Value:
    index, wide = whole("i", x.shape), op.accumulator(x.dtype)
    at = index[op.dim]

    def update(body: Body, totals: ir.Value) -> tuple[Index, Value]:
        element = body.read(Access(node.inputs[0], index), x.dtype).cast(wide)
        before = body.extract(totals, replaced(index, op.dim, sizes.maximum(at - 1, 0)), wide)
        first = element + 0.0 if op.starts_at_zero(wide) else element
        return index, body.size(at).eq(0).where(first, combiner(op.combine).element(before, element))

    totals = builder.updated(builder.filled(x.shape, builder.top.constant(0, wide)), index, update)
    return builder.converted(totals, x.shape, wide, x.dtype)


def _scatter(
    builder: TensorBuilder, node: Node, op: Scatter, x: TensorType, positions: TensorType, updates: TensorType
) -> ir.Value:
    index, end = whole("i", replaced(x.shape, op.dim, *positions.shape)), op.dim + positions.rank
    position = Access(node.inputs[1], index[op.dim : end])
    target = (*index[: op.dim], Lookup(position, x.shape[op.dim]).expr, *index[end:])

    def update(body: Body, current: ir.Value) -> tuple[Index, Value]:
        at = body.read(position, positions.dtype).cast(DType.int64)
        body.fault((at < 0) | (at >= body.size(x.shape[op.dim])), OUT_OF_RANGE)
        new = body.read(Access(node.inputs[2], broadcast_index(index, updates.shape)), x.dtype)
        if op.combine == "replace":
            return target, new
        old, wide = body.extract(current, target, x.dtype), x.dtype.compute
        return target, combiner(op.combine).element(old.cast(wide), new.cast(wide)).cast(x.dtype)

    # Bufferization would otherwise be free to update an argument in place.
    copy = builder.moved("linalg.copy", builder.top.values[node.inputs[0]], builder.empty(x.shape, x.dtype))
    return builder.updated(copy, index, update)


def _argsort(builder: TensorBuilder, node: Node, op: Argsort, x: TensorType) -> ir.Value:
    """These dialects have no sort, so it counts the elements that come before each one."""
    index, other = whole("i", x.shape), Counter("k", x.shape[op.dim])
    reads = [Access(node.inputs[0], at) for at in (index, replaced(index, op.dim, other.expr))]

    def count(body: Body, total: ir.Value, *pair: Value) -> Value:
        high, low = (each.cast(x.dtype.compute) for each in (pair[::-1] if op.descending else pair))
        is_earlier = body.size(other.expr) < body.size(index[op.dim])
        precedes = is_earlier.where(~_is_less(high, low), _is_less(low, high))
        return body.wrap(total, DType.int64) + precedes.cast(DType.int64)

    zeros = builder.filled(x.shape, builder.top.constant(0, DType.int64))
    ranks = builder.generic(zeros, index, reads, count, [other])
    rank = Access(node.result, index)

    def update(body: Body, _: ir.Value) -> tuple[Index, Value]:
        body.known[rank] = body.extract(ranks, index, DType.int64)
        return replaced(index, op.dim, Lookup(rank, other.extent).expr), body.size(index[op.dim])

    return builder.updated(builder.empty(x.shape, DType.int64), index, update)


def _is_less(a: Value, b: Value) -> Value:
    """NaN is greater than any number."""
    return (a < b) | (b.ne(b) & a.eq(a))


_BY_ROLE: dict[Role, Callable[..., ir.Value]] = {
    Role.INDEXING: _elementwise,
    Role.ELEMENTWISE: _elementwise,
    Role.REDUCTION: _reduction,
}
# The ops that bring loops of their own, and two for which upstream has a plainer form than a generic.
_BY_CLASS: dict[type, Callable[..., ir.Value]] = {
    Matmul: _matmul,
    Scan: _scan,
    Scatter: _scatter,
    Argsort: _argsort,
    Reshape: _reshape,
    Copy: _copy,
}
