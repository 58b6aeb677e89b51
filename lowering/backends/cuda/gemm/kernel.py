"""The kernel for a product and the ops around it, which chooses a method by the sizes.

Where those are symbolic, each method that their range allows is launched, and all but one with no blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Role
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.ops.linear import Matmul
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cuda.gemm import library
from devir.lowering.backends.cuda.gemm.gemv import GemvKernel, most_rows, plain_kernel
from devir.lowering.backends.cuda.gemm.methods import CUBLAS, GEMV, TILES, Methods
from devir.lowering.backends.cuda.gemm.mma import MmaKernel
from devir.lowering.backends.cuda.gemm.prepare import prepare_convolution, prepare_matmul
from devir.lowering.backends.cuda.gemm.product import Product
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder, SizedBuffer
from devir.lowering.host.provenance import describe_launch

# Of the ops before the right input, which are repeated for each tile of rows.
MAX_WIDENING_COST = 20


class GemmKernel(Kernel, name="gemm"):
    computes, prepares = (PackedMatmul,), (Matmul, Convolution)
    takes_epilogue = reads_padding = True

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array:
        a, b = inputs_of(builder, node)
        if isinstance(node.op, Convolution):
            return prepare_convolution(node.op, a, b)
        return prepare_matmul(a, b, node.type.dtype)

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        is_in_columns = anchor.type.dtype.is_float and graph.type_of(anchor.inputs[1]).shape[-1] == 1
        return is_in_columns and (len(anchor.inputs) == 2 or not Product(graph, anchor).needs_library)

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        product = Product(graph, anchor)
        return not product.needs_library or library.layout_of(graph, product, position) is not None

    @staticmethod
    def takes_gate(graph: Graph, anchor: Node) -> bool:
        return True

    @staticmethod
    def takes_prologue(graph: Graph, anchor: Node, position: int, nodes: Sequence[Node]) -> bool:
        """A few rows may come from a norm, and the right input from narrower elements."""
        product, result = Product(graph, anchor), nodes[-1].type
        if product.needs_library or result.numel != graph.type_of(anchor.inputs[position]).numel:
            return False
        reduced = [graph.type_of(node.inputs[0]).numel for node in nodes if node.op.role is Role.REDUCTION]
        if position == 0:
            fewest = max(sizes.interval(product.row.extent)[0], 1)
            # Every block repeats the prologue, so that must be no more work than its result.
            is_light = all(count == result.numel for count in reduced)
            return is_light and fewest <= most_rows(product, has_prologue=True)
        read = {value for node in nodes for value in node.inputs} - {node.result for node in nodes}
        nbytes = sizes.total(graph.type_of(value).nbytes for value in read)
        is_cheap = not reduced and sum(node.op.cost for node in nodes) <= MAX_WIDENING_COST
        return is_cheap and sizes.example(nbytes) < sizes.example(result.nbytes)

    @staticmethod
    def suits(fusion: Fusion) -> bool:
        assert fusion.anchor is not None
        product = Product(fusion.graph, fusion.anchor)
        return not product.needs_library or library.can_compute(fusion, product)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        prologue, body = _split(fusion)
        methods = Methods(body, has_prologue=prologue is not None)
        choices = methods.choices(schedule.streams_weights)
        best = next(iter(choices)) if len(choices) == 1 else "dynamic"
        chosen = schedule.choose("method", best, methods.possible())
        choices = choices if chosen == best else {chosen: 1}
        self.methods = [(_build(name, fusion, body), when) for name, when in choices.items()]
        # The matrix-vector kernel computes the prologue itself.
        self.stores_prologue = 1 - choices.get(GEMV, 0)
        self.prologue = (
            plain_kernel(prologue, Schedule({})) if prologue and self.stores_prologue != 0 else None
        )

    def define(self, host: HostBuilder) -> None:
        for kernel in filter(None, (self.prologue, *(method for method, _ in self.methods))):
            kernel.define(host)

    def launch(self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer]) -> ir.Operation:
        prologue, body = _split(fusion)
        if prologue and self.prologue:
            stored = host.temporary(prologue.root.type, self.stores_prologue)
            host.buffers[prologue.root.result] = stored[0]
            describe_launch(self.prologue.launch(host, prologue, [stored], self.stores_prologue), prologue)
        for method, when in self.methods:
            part = fusion if isinstance(method, GemvKernel) else body
            last = describe_launch(method.launch(host, part, outputs, when), part)
        return last


def _split(fusion: Fusion) -> tuple[Fusion | None, Fusion]:
    """The ops before the left input, and the others."""
    last = fusion.prologue(0)
    return (fusion.part([last]), fusion.part(fusion.results, [last])) if last else (None, fusion)


def _build(method: str, fusion: Fusion, body: Fusion) -> GemvKernel | MmaKernel | library.LibraryKernel:
    if method == GEMV:
        return GemvKernel(fusion)
    return (
        MmaKernel(body, TILES[method]) if method in TILES else library.LibraryKernel(body, method == CUBLAS)
    )
