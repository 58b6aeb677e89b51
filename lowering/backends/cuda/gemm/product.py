"""The indices of a product on a GPU, where it is a `packed_matmul` whose panels are one column wide."""

from __future__ import annotations

from devir.dialect.definition.access import Access, Index, Lookup, broadcast_index, unflatten
from devir.dialect.graph import Graph, Node
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType


class Product:
    """Its counters, and the elements of its inputs that they lead to."""

    def __init__(self, graph: Graph, node: Node) -> None:
        *batch, rows, columns = node.type.shape
        left, right = (graph.type_of(value) for value in node.inputs[:2])
        self.dtype = left.dtype
        self.needs_library = self.dtype is DType.float64
        self.batch, self.k = Counter("batch", sizes.product(batch)), Counter("k", right.shape[-2])
        self.row, self.column = Counter("row", rows), Counter("column", columns)
        self.matrix: Index = unflatten(self.batch.expr, tuple(batch))
        self.left = Access(
            node.inputs[0], broadcast_index((*self.matrix, self.row.expr, self.k.expr), left.shape)
        )
        # Where it says which of the right input's matrices to take, as in a mixture of experts.
        self.chosen = [
            Access(value, broadcast_index(self.matrix, graph.type_of(value).shape))
            for value in node.inputs[2:]
        ]
        matrix = [Lookup(each, right.shape[0]).expr for each in self.chosen] or self.matrix
        self.right = Access(
            node.inputs[1], broadcast_index((*matrix, self.column.expr, self.k.expr, 0), right.shape)
        )

    def at_matrix(self, emitter: GpuEmitter, batch: Value) -> GpuEmitter:
        """An emitter that can read the inputs of one matrix of the result."""
        at = emitter.inner({self.batch: batch})
        for access in self.chosen:
            at.element(access)
        return at


class Epilogue:
    """It runs over the `outputs` of a row, each of which needs one column of the product in each half."""

    def __init__(self, fusion: Fusion, product: Product) -> None:
        self.halves = 2 if fusion.has_gate else 1
        self.outputs = product.column.extent // self.halves
        self.output = Counter("output", self.outputs)
        self.loop = Loop(self.output, self.outputs)
        self.root = fusion.root_access((*product.matrix, product.row.expr, self.output.expr))
        self.accesses = [*loads_of(fusion, self.root), *fusion.stores(self.root)]
        self.cost = 1 + sum(node.op.cost for node in fusion.nodes if node is not fusion.anchor)


def loads_of(fusion: Fusion, start: Access) -> list[Access]:
    """The elements of buffers that `start` needs, other than through the anchor."""
    needed = fusion.walk(start, lambda access: fusion.member(access.value) is fusion.anchor)
    return [access for access in needed if access.value in fusion.buffers and not access.is_void]
