"""Products as calls of cuBLASLt or cuBLAS, followed by a kernel for the ops that those cannot do.

Their matrices are column-major, so they see each of ours transposed, and `c = a b` becomes `c' = b' a'`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from devir.dialect.builders.array import Array
from devir.dialect.definition.access import Access, counters_in, unflatten
from devir.dialect.definition.op import Requirement
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.pointwise.arithmetic import Add
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Reshape, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.cuda.gemm.product import Product
from devir.lowering.backends.cuda.kernels.pointwise import PointwiseKernel
from devir.lowering.backends.cuda.target import allows_tf32
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.fusion.fusion import Fusion, by_value
from devir.lowering.host.builder import HostBuilder, SizedBuffer
from devir.lowering.host.provenance import describe_launch
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.cuda.libraries.matmul import LtMatmul
from devir.runtime.dtypes import DType
from devir.runtime.plan.routine import Span

# The libraries take sizes, batch counts and leading dimensions of up to 32 bits.
LIMIT = 2**31 - 1
_TOO_LARGE = "a matmul has a size or a stride of {}, but cuBLAS takes at most {}; split the product"


@dataclass(frozen=True)
class Layout:
    """Where the matrices of an operand lie in the buffer of `stored`, in elements."""

    stored: ir.Value
    offset: Size
    leading: Size
    stride: Size
    transposed: bool


def _layout(graph: Graph, stored: Access, batch: Counter, rows: Counter, columns: Counter) -> Layout | None:
    """None if the libraries cannot read the elements at `stored`."""
    offset, steps = stored.offset(graph), dict[Counter, Size]()
    for counter in (batch, rows, columns):
        step = sizes.coefficient(offset, counter)
        if step is None or counters_in([step]) or not sizes.at_most(0, step):
            return None
        steps[counter] = step
        offset -= step * counter.expr
    is_too_large = any(sizes.at_most(LIMIT + 1, each.extent) for each in steps)
    if is_too_large or stored.guards or stored.looks_up or by_value(graph, stored.value):
        return None
    for transposed, across, along in ((False, rows, columns), (True, columns, rows)):
        leading = along.extent if across.extent == 1 else steps[across]
        fits = sizes.at_most(along.extent, leading) and not sizes.at_most(LIMIT + 1, leading)
        if fits and (along.extent == 1 or steps[along] == 1):
            return Layout(stored.value, offset, leading, steps[batch], transposed)
    return None


def can_read(x: Array) -> bool:
    """Whether the libraries can read these matrices through their views."""
    graph, (*batch, rows, columns) = x.builder.graph, x.shape
    counters = Counter("batch", sizes.product(batch)), Counter("row", rows), Counter("column", columns)
    index = (*unflatten(counters[0].expr, tuple(batch)), counters[1].expr, counters[2].expr)
    *_, stored = graph.view_chain(Access(x.value, index))
    return _layout(graph, stored, *counters) is not None


def layout_of(graph: Graph, product: Product, position: int) -> Layout | None:
    """That of an input, behind its views."""
    *_, stored = graph.view_chain((product.left, product.right)[position], padded=True)
    sides = (product.k, product.column) if position else (product.row, product.k)
    return _layout(graph, stored, product.batch, *sides)


def can_compute(body: Fusion, product: Product) -> bool:
    layouts = [layout_of(body.graph, product, position) for position in (0, 1)]
    return all(layout and layout.stored in body.buffers for layout in layouts)


@dataclass(frozen=True)
class Addends:
    """What cuBLASLt adds to the sums itself, which gives the result of `last`. It rounds only once."""

    last: Node
    bias: ir.Value | None = None
    residual: ir.Value | None = None


def addends_of(fusion: Fusion, product: Product, can_add: bool = True) -> Addends:
    """Follows the anchor's result for as long as it has one use, which the library can do."""
    graph, dtype = fusion.graph, product.dtype
    assert fusion.anchor is not None
    best = found = Addends(fusion.anchor)
    at = Access(found.last.result, (*product.matrix, product.row.expr, product.column.expr))
    while found.last not in fusion.results:
        user, *others = (node for node in fusion.nodes for value in node.inputs if value == at.value)
        if others or not graph.is_one_to_one(user, at.value):
            break
        before, at = at, Access(user.result, user.op.target(at.index, user.type, found.last.type))
        if type(user.op) is Add and can_add and user.type.dtype in (dtype, dtype.compute):
            (read,) = (each for each in graph.reads(user, at) if each.value != before.value)
            addend = _unconverted(fusion, read, dtype)
            offset = addend and addend.offset(graph)
            if addend and offset == product.column.expr and product.batch.extent == 1 and not found.bias:
                found = replace(found, bias=addend.value)
            elif addend and offset == at.offset(graph) and not found.residual:
                found = replace(found, residual=addend.value)
            else:
                break
        elif not isinstance(user.op, Reshape) and user.op != Cast(dtype):
            break
        found = replace(found, last=user)
        if user.type.dtype is dtype or not (found.bias or found.residual):
            best = found
    return best


def _unconverted(fusion: Fusion, access: Access, dtype: DType) -> Access | None:
    """Where the element lies in a buffer of `dtype`, if it is at most widened on its way."""
    while (node := fusion.member(access.value)) and (
        isinstance(node.op, View) or node.op == Cast(dtype.compute)
    ):
        (access,) = fusion.graph.reads(node, access)
    return (
        access
        if access.value in fusion.buffers and fusion.graph.type_of(access.value).dtype is dtype
        else None
    )


class LibraryKernel(Kernel):
    """With `is_plain` it calls cuBLAS, which then reads no weight but the matrix."""

    def __init__(self, fusion: Fusion, is_plain: bool) -> None:
        super().__init__(fusion, Schedule({}))
        self.is_plain = is_plain
        rest = self._split(fusion)[-1]
        self.epilogue = PointwiseKernel(rest, Schedule({})) if rest else None

    def _split(self, fusion: Fusion) -> tuple[Product, Addends, Fusion | None]:
        """The last is what remains for a kernel."""
        assert fusion.anchor is not None
        product = Product(fusion.graph, fusion.anchor)
        addends = addends_of(fusion, product, can_add=not self.is_plain)
        remaining = [node for node in fusion.results if node is not addends.last]
        return product, addends, fusion.part(remaining, [addends.last]) if remaining else None

    def define(self, host: HostBuilder) -> None:
        if self.epilogue:
            self.epilogue.define(host)

    def launch(
        self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer], when: Size = 1
    ) -> ir.Operation:
        product, addends, rest = self._split(fusion)
        last, written = addends.last, dict(zip(fusion.results, outputs, strict=True))
        result = written[last] if last in written else host.temporary(last.type, when)
        call = host.call_library(self._routine(host, product, addends, result, when))
        describe_launch(call, fusion.part([last]))
        if self.epilogue is None or rest is None:
            return call
        host.buffers[last.result] = result[0]
        return describe_launch(
            self.epilogue.launch(host, rest, [written[node] for node in rest.results], when), rest
        )

    def _routine(
        self, host: HostBuilder, product: Product, addends: Addends, result: SizedBuffer, when: Size
    ) -> Gemm:
        left, right = (layout_of(host.graph, product, position) for position in (0, 1))
        assert left is not None and right is not None
        batch, m, n, k = (each.extent for each in (product.batch, product.row, product.column, product.k))
        for size in dict.fromkeys([n, m, k, batch, left.leading, right.leading]):
            if not sizes.at_most(size, LIMIT):
                host.require(Requirement(size * when, "sle", LIMIT, _TOO_LARGE))
        gemm = Gemm(
            Span(*result),
            Span(*host.sized(right.stored)),
            Span(*host.sized(left.stored)),
            m=n,
            n=m,
            k=k,
            batch=batch * when,
            offset_a=right.offset,
            lda=right.leading,
            stride_a=right.stride,
            offset_b=left.offset,
            ldb=left.leading,
            stride_b=left.stride,
            offset_c=0,
            ldc=n,
            stride_c=m * n,
            dtype=product.dtype,
            result_dtype=addends.last.type.dtype,
            transpose_a=right.transposed,
            transpose_b=left.transposed,
        )
        if self.is_plain:
            return gemm
        bias, residual = (
            Span(*(host.sized(each) if each else host.temporary(addends.last.type, when=0)))
            for each in (addends.bias, addends.residual)
        )
        return LtMatmul(**vars(gemm), bias=bias, residual=residual, tf32=allows_tf32(host.graph.function))
