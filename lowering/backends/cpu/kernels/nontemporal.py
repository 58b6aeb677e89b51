"""Pointwise kernels that move more data than the caches hold.

They fetch their inputs ahead, and write around the caches, which saves reading the result's lines first.
"""

from __future__ import annotations

from devir.dialect.mlir import llvm
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.target import shared_cache_bytes
from devir.lowering.codegen.emitter import Emitter, stride_of
from devir.lowering.codegen.loop_nest import Loop, LoopNest
from devir.lowering.codegen.value import Value

AHEAD_BYTES = 2048


class Streams:
    def __init__(self, nest: LoopNest, across: Loop) -> None:
        self.nest, graph = nest, nest.graph
        self.loads = [
            access
            for access in filter(nest.is_load, nest.order)
            if not access.guards and not access.looks_up
            if stride_of(access.offset(graph), across.counter) == 1
        ]
        buffers = {nest.root.value, *(access.value for access in self.loads)}
        self.nbytes = sizes.total(graph.type_of(value).nbytes for value in buffers)
        self.least = shared_cache_bytes() * 3 // 4

    @staticmethod
    def choose(nest: LoopNest, across: Loop | None) -> Streams | None:
        if len(nest.sweeps) > 1 or across is None or across is not nest.outer[-1]:
            return None
        streams = Streams(nest, across)
        return streams if sizes.example(streams.nbytes) >= streams.least else None

    def store(self, emitter: Emitter, value: Value) -> None:
        """One vector of the result."""
        if emitter.mask:
            return emitter.store(self.nest.root, value)
        for access in self.loads:
            pointer, _ = emitter.locate(emitter.inputs[access.value], access)
            for lane in range(0, emitter.width, 64 // pointer.dtype.itemsize):
                (pointer + (lane + AHEAD_BYTES // pointer.dtype.itemsize)).prefetch()
        pointer, width = emitter.locate(emitter.output, self.nest.root)
        alignment = min(width * pointer.dtype.itemsize, 64)
        bypasses = (pointer.address() % alignment).eq(0) & (emitter.integer(self.nbytes) >= self.least)
        with emitter.code.when(bypasses):
            pointer.store(value.spread(width), alignment=alignment, is_cached=False)
        with emitter.code.when(~bypasses):
            emitter.store(self.nest.root, value)

    def finish(self) -> None:
        """Such stores are not ordered with those that tell other threads of the result."""
        llvm.fence(llvm.AtomicOrdering.seq_cst)
