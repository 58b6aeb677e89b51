"""Sorting on the CPU."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.mlir import ir
from devir.dialect.ops.internal import PartialArgsort
from devir.dialect.ops.ordering import Argsort
from devir.dialect.ops.views import Slice
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.function import CpuFunctionBuilder
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.scan_sort_scatter import ArgsortFibers
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

_POSITIONS = 1 << 32


def sort_partly(builder: OpBuilder, op: Slice, positions: ir.Value) -> Array | None:
    """For a slice from the start of a sort that nothing else reads, as `topk` makes."""
    sort = builder.graph.node(positions)
    if sort is None or type(sort.op) is not Argsort or len(list(positions.uses)) > 1:
        return None
    if (op.dim, op.start, op.step) != (sort.op.dim, 0, 1) or not isinstance(op.length, int):
        return None
    return builder.emit(PartialArgsort(op.dim, sort.op.descending, op.length), builder.wrap(sort.inputs[0]))


class NetworkFibers(ArgsortFibers):
    """Batcher's merge exchange, on words that hold a key above its position. It has no branch on data."""

    def emit(self, emitter: Emitter) -> None:
        code, length = emitter.code, emitter.integer(self.length)
        assert isinstance(code, CpuFunctionBuilder)
        if not sizes.at_most(self.length, _POSITIONS):
            with code.when(length > _POSITIONS):
                super().emit(emitter)
        with code.when(length <= _POSITIONS):
            start = emitter.inner({self.position: code.integer(0)})
            words, _ = start.locate(emitter.output, self.along(self.anchor.result))
            with code.loop(0, length) as position:
                words[position] = (self._key(emitter, position).cast(DType.int64) << 32) | position
            _merge_exchange(code, words, length)
            with code.loop(0, length) as position:
                words[position] = words[position] & (_POSITIONS - 1)

    def _key(self, emitter: Emitter, position: Value) -> Value:
        """An int32 in the order wanted. Both zeros are equal, and NaN is the greatest."""
        assert isinstance(self.anchor.op, Argsort)
        value = self.read(emitter, position)
        if value.dtype.is_float:
            value = value.cast(DType.float32) + 0
            bits = value.bitcast(DType.int32)
            value = value.ne(value).where(0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))
        return ~value.cast(DType.int32) if self.anchor.op.descending else value.cast(DType.int32)


def _merge_exchange(code: CpuFunctionBuilder, words: Pointer, length: Value) -> None:
    """Knuth's Algorithm 5.2.2M, with its names."""
    half = code.variable(1)
    with code.repeat_while(lambda: half.get() * 2 < length):
        half.set(half.get() * 2)
    p = code.variable(half.get())
    with code.repeat_while(lambda: p.get() > 0):
        q, r, d = code.variable(half.get()), code.variable(0), code.variable(p.get())
        with code.repeat_while(lambda: d.get() > 0):
            _exchange(code, words, (length - d.get()).greatest(0), d.get(), p.get(), r.get())
            d.set(q.get() - p.get())
            q.set(q.get() >> 1)
            r.set(p.get())
        p.set(p.get() >> 1)


def _exchange(code: CpuFunctionBuilder, words: Pointer, count: Value, d: Value, p: Value, r: Value) -> None:
    """Orders each `i < count` that has `i & p == r` with `i + d`. No word is in two such pairs."""
    lanes = code.target.lanes(DType.int64)
    # Masked stores are slow on some CPUs, so they are kept for the tail and for vectors that overlap.
    whole = (d >= lanes).where(count & -lanes, 0)
    for start, stop, masked in ((0, whole, False), (whole, count, True)):
        with code.loop(start, stop, lanes) as first:
            chosen = ((first + code.lane_numbers(lanes)) & p).eq(r)
            mask = chosen & code.first_lanes(count - first, lanes) if masked else None
            low, high = words + first, words + (first + d)
            a, b = low.load(lanes, mask), high.load(lanes, mask)
            swaps = chosen & (b < a)
            low.store(swaps.where(b, a), mask)
            high.store(swaps.where(a, b), mask)
