"""Matmuls, as calls of cuBLAS's strided-batched GEMM.

cuBLAS's matrices are column-major, so it sees each of ours transposed, and `c = a b` becomes `c' = b' a'`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.access import Access, counting, loops_of
from devir.dialect.definition.op import Requirement
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.linear import Matmul
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.kernel import Kernel
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion, by_value
from devir.lowering.host.builder import HostBuilder, SizedBuffer
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.dtypes import DType
from devir.runtime.plan.routine import Span

# cuBLAS takes its sizes, batch count and leading dimensions as 32-bit integers.
LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Layout:
    """Where the matrices of an operand lie in the buffer of `stored`, in elements."""

    stored: ir.Value
    offset: Size
    leading: Size
    stride: Size
    transposed: bool = False


def _prepare(a: Array, b: Array, dtype: DType) -> Array | None:
    """`a @ b` with the same leading dimensions on both sides, or without cuBLAS. None if it is so already."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    rank = max(a.rank, b.rank)
    left, right = ((1,) * (rank - x.rank) + x.shape[:-2] for x in (a, b))
    batch = tuple(other if size == 1 else size for size, other in zip(left, right, strict=True))
    if k == 0:
        return a.builder.full((*batch, m, n), 0, dtype)
    if not a.dtype.is_float or any(
        sizes.at_most(LIMIT + 1, size) for size in (m, n, k, sizes.product(batch))
    ):
        wide = a.dtype.compute
        return (a.cast(wide).unsqueeze(-1) * b.cast(wide).unsqueeze(-3)).sum(-2).cast(dtype)
    # Dimensions along which `b` is repeated are better taken as further rows of `a`.
    kept = len(batch) - len(list(itertools.takewhile(lambda size: size == 1, reversed(right))))
    rows = sizes.product(batch[kept:]) * m
    if rows != m and not sizes.at_most(LIMIT + 1, rows):
        tall = a.reshape(*left[:kept], rows, k)
        spread = (x.broadcast(*batch, *x.shape[-2:]) for x in (a, b))
        graph = a.builder.graph
        if _is_readable(graph, tall.value) or not all(_is_readable(graph, x.value) for x in spread):
            return a.builder.emit(Matmul(), tall, b.reshape(*right[:kept], k, n), dtype=dtype).reshape(
                *batch, m, n
            )
    if a.shape[:-2] == b.shape[:-2]:
        return None
    return a.builder.emit(Matmul(), a.broadcast(*batch, m, k), b.broadcast(*batch, k, n), dtype=dtype)


def _is_readable(graph: Graph, value: ir.Value) -> bool:
    *_, stored = graph.view_chain(_whole(graph, value))
    return not by_value(graph, stored.value) and _layout(graph, value, stored) is not None


def _whole(graph: Graph, value: ir.Value) -> Access:
    return Access(value, counting("i", graph.type_of(value).shape))


def _layout(graph: Graph, value: ir.Value, stored: Access) -> Layout | None:
    """None if cuBLAS cannot read `value`, whose element at `_whole` is `stored`."""
    index, offset = _whole(graph, value).index, stored.offset(graph)
    steps: dict[Counter, Size] = {}
    for counter in loops_of(index):
        step = sizes.coefficient(offset, counter)
        if step is None or sizes.leaves(step) & set(loops_of(index)) or not sizes.at_most(0, step):
            return None
        steps[counter] = step
        offset -= step * counter.expr
    batch = loops_of(index[:-2])
    if any(steps[outer] != steps[inner] * inner.extent for outer, inner in itertools.pairwise(batch)):
        return None
    rows, columns = (next(iter(loops_of((at,))), None) for at in index[-2:])
    for transposed, across, along in ((False, rows, columns), (True, columns, rows)):
        length = along.extent if along else 1
        leading = steps[across] if across else length
        fits = sizes.at_most(length, leading) and not sizes.at_most(LIMIT + 1, leading)
        if fits and (along is None or steps[along] == 1):
            return Layout(stored.value, offset, leading, steps[batch[-1]] if batch else 0, transposed)
    return None


class CublasKernel(Kernel, name="cublas"):
    computes = prepares = (Matmul,)

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        a, b = inputs_of(builder, node)
        return _prepare(a, b, node.type.dtype)

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        return _is_readable(graph, anchor.inputs[position])

    @staticmethod
    def suits(fusion: Fusion) -> bool:
        """Whether it is in the form that `prepare` leaves."""
        return fusion.root.type.dtype.is_float and all(
            _operand(fusion, value) for value in fusion.root.inputs
        )

    def launch(self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer]) -> ir.Operation:
        graph, node = fusion.graph, fusion.root
        *batch, m, n = node.type.shape
        left, right = (_operand(fusion, value) for value in node.inputs)
        assert left is not None and right is not None
        k = graph.type_of(node.inputs[0]).shape[-1]
        for size in dict.fromkeys([n, m, k, sizes.product(batch), left.leading, right.leading]):
            if not sizes.at_most(size, LIMIT):
                message = (
                    "a matmul has a size or a stride of {}, but cuBLAS takes at most {}; split the product"
                )
                host.require(Requirement(size, "sle", LIMIT, message))
        call = Gemm(
            Span(*outputs[0]),
            Span(*host.sized(right.stored)),
            Span(*host.sized(left.stored)),
            m=n,
            n=m,
            k=k,
            batch=sizes.product(batch),
            offset_a=right.offset,
            lda=right.leading,
            stride_a=right.stride,
            offset_b=left.offset,
            ldb=left.leading,
            stride_b=left.stride,
            offset_c=0,
            ldc=n,
            stride_c=m * n,
            dtype=graph.type_of(node.inputs[0]).dtype,
            result_dtype=node.type.dtype,
            transpose_a=right.transposed,
            transpose_b=left.transposed,
        )
        return host.call_library(call)


def _operand(fusion: Fusion, value: ir.Value) -> Layout | None:
    graph = fusion.graph
    chain = graph.view_chain(_whole(graph, value))
    stored = next((access for access in chain if access.value in fusion.buffers), None)
    if stored is None or graph.type_of(value).shape[:-2] != fusion.root.type.shape[:-2]:
        return None
    return _layout(graph, value, stored)
