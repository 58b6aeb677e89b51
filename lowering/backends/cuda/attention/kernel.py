"""The kernel for attention, which decides by the sizes whether several blocks share a query's keys."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.ops.attention import ATTENTIONS
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cuda.attention.methods import SplitKernel, WholeKernel
from devir.lowering.backends.cuda.attention.tile import MAX_HEAD_SIZE, choose_tile
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder, SizedBuffer
from devir.lowering.host.provenance import describe_launch
from devir.runtime.dtypes import DType

MAX_PARTS = 32
# Keys are split until there are so many blocks.
ENOUGH_BLOCKS = 256
# A second launch pays only beyond so many keys, and so many for each query. These are estimates.
FEW_KEYS, FEW_KEYS_PER_QUERY = 256, 8
# With a mask, only up to so many queries. More are a prompt, whose cache is often mostly empty.
FEW_QUERIES = 128


class AttentionKernel(Kernel, name="attention"):
    computes, takes_epilogue = ATTENTIONS, True

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        head_sizes = [graph.type_of(value).shape[-1] for value in anchor.inputs[:3]]
        fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in head_sizes)
        return fits and anchor.type.dtype.compute is DType.float32

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        return True

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        parts = schedule.choose_size("parts", _best_parts(fusion), range(1, MAX_PARTS + 1))
        is_split = sizes.minimum(parts - 1, 1)
        methods = [(WholeKernel(fusion), 1 - is_split), (SplitKernel(fusion, parts), is_split)]
        self.methods = [(method, when) for method, when in methods if when != 0]

    def define(self, host: HostBuilder) -> None:
        for method, _ in self.methods:
            method.define(host)

    def launch(self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer]) -> ir.Operation:
        for method, when in self.methods:
            last = describe_launch(method.launch(host, fusion, outputs, when), fusion)
        return last


def _best_parts(fusion: Fusion) -> Size:
    indices = AttentionIndices(fusion)
    tile, keys = choose_tile(indices), indices.key.extent
    assert fusion.anchor is not None
    queries = fusion.anchor.type.shape[-2]
    if sizes.at_most(keys, FEW_KEYS_PER_QUERY * queries):
        return 1
    excess = keys - sizes.maximum(FEW_KEYS_PER_QUERY * queries, FEW_KEYS)
    if indices.masks:
        excess = sizes.minimum(excess, FEW_QUERIES + 1 - queries)
    blocks = sizes.maximum(indices.batch.extent * sizes.ceildiv(indices.row.extent, tile.rows), 1)
    most = sizes.minimum(sizes.minimum(sizes.ceildiv(keys, tile.keys), MAX_PARTS), ENOUGH_BLOCKS // blocks)
    return sizes.maximum(most * sizes.minimum(sizes.maximum(excess, 0), 1), 1)
