"""The kernel that cuts a quantized GEMM's input into blocks, and rounds them."""

from __future__ import annotations

import functools
import math
import operator

from devir.dialect.definition.access import Access, stride_of, unflatten
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.quantized.packed import LEAST_PEAK, BlockedInput
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.work import WorkItems
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# Adding this rounds a small float32 to an integer, which is then in the low bits.
_ROUNDER = 1.5 * 2**23


def _counters(graph: Graph, anchor: Node) -> tuple[Counter, Counter, Access]:
    *outer, depth = graph.type_of(anchor.inputs[0]).shape
    row, k = Counter("row", sizes.product(outer)), Counter("k", depth)
    return row, k, Access(anchor.inputs[0], (*unflatten(row.expr, tuple(outer)), k.expr))


class BlockedInputKernel(CpuKernel, name="blocked_input"):
    computes = (BlockedInput,)

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        _, k, element = _counters(graph, anchor)
        *_, stored = graph.view_chain(element, padded=True)
        return stride_of(stored.offset(graph), k) == 1

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        assert isinstance(self.anchor.op, BlockedInput)
        self.op = self.anchor.op
        self.row, self.k, self.element = _counters(fusion.graph, self.anchor)
        self.width = schedule.choose("vector_width", math.gcd(self.target.lanes(), self.op.group))
        self.blocks = sizes.example(self.k.extent) // self.op.group

    @property
    def work(self) -> WorkItems:
        return WorkItems(self.row.extent, self.blocks * (8 * self.op.group // self.width + 30))

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code, op = emitter.code, self.op
        with code.loop(begin, end) as row, code.loop(0, self.blocks) as block:
            at = emitter.inner({self.row: row})
            vectors = [
                at.along(self.k, block * op.group + first, self.width)
                .element(self.element)
                .cast(DType.float32)
                for first in range(0, op.group, self.width)
            ]
            self._store(emitter.output + (row * self.blocks + block) * op.words, vectors)

    def _store(self, block: Pointer, vectors: list[Value]) -> None:
        floats, scale = block.to(DType.float32), block.code.constant(1, DType.float32)
        if self.op.rounds:
            neighbours = [lane ^ 1 for lane in range(self.width)]
            pairs = [each + each.shuffle(each, neighbours) for each in vectors if self.op.bounds_pairs]
            # As integers, magnitudes keep their order and a NaN is the largest.
            magnitudes = (vector.bitcast(DType.int32) & 0x7FFFFFFF for vector in vectors + pairs)
            peak = functools.reduce(Value.greatest, magnitudes).fold(Value.greatest)
            peak = peak.greatest(scale.like(LEAST_PEAK).bitcast(DType.int32)).bitcast(DType.float32)
            scale, factor = peak / self.op.top_code, self.op.top_code / peak
            shifted = [vector * factor + _ROUNDER for vector in vectors]
            vectors = [each - _ROUNDER for each in shifted]
            for number, each in enumerate(shifted):
                (block.to(DType.int8) + number * self.width).store(each.bitcast(DType.int32))
        else:
            for number, vector in enumerate(vectors):
                (floats + number * self.width).store(vector)
        floats[self.op.code_words] = scale
        floats[self.op.code_words + 1] = functools.reduce(operator.add, vectors).fold(operator.add)
