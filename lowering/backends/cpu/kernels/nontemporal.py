"""Pointwise kernels that move more data than the caches hold.

They fetch their inputs ahead, and write around the caches, which saves reading the result first.
"""

from __future__ import annotations

from devir.dialect.definition.access import stride_of
from devir.dialect.mlir import llvm
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.target import Target
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.fusion.loop_nest import Loop, LoopNest

AHEAD_BYTES = 2048


class NontemporalStores:
    def __init__(self, nest: LoopNest, across: Loop, target: Target) -> None:
        self.nest, graph = nest, nest.graph
        self.loads = [
            access
            for access in nest.loads
            if not access.guards and not access.looks_up
            if stride_of(access.offset(graph), across.counter) == 1
        ]
        buffers = {access.value for access in (*nest.stores, *self.loads)}
        self.nbytes = sizes.total(graph.type_of(value).nbytes for value in buffers)
        # A call that moves fewer bytes than this stores as usual.
        self.least = target.shared_cache_bytes * 3 // 4

    @staticmethod
    def choose(
        nest: LoopNest, across: Loop | None, target: Target, schedule: Schedule
    ) -> NontemporalStores | None:
        if len(nest.inner_nests) > 1 or across is None or across is not nest.outer[-1]:
            return None
        if any(stride_of(access.offset(nest.graph), across.counter) != 1 for access in nest.stores):
            return None
        stores = NontemporalStores(nest, across, target)
        pays = sizes.example(stores.nbytes) >= stores.least
        stores.least *= pays
        return stores if schedule.choose("nontemporal", pays, (False, True)) else None

    def store(self, emitter: Emitter) -> None:
        """One vector of each result."""
        values = {access: emitter.element(access) for access in self.nest.stores}
        if emitter.mask:
            return emitter.store_results(self.nest.root)
        for access in self.loads:
            pointer, _ = emitter.locate(emitter.inputs[access.value], access)
            for lane in range(0, emitter.width, 64 // pointer.dtype.itemsize):
                (pointer + (lane + AHEAD_BYTES // pointer.dtype.itemsize)).prefetch()
        for access, value in values.items():
            pointer, width = emitter.locate(emitter.outputs[access.value], access)
            alignment = min(width * pointer.dtype.itemsize, 64)
            bypasses = (pointer.address() % alignment).eq(0) & (emitter.integer(self.nbytes) >= self.least)
            with emitter.code.when(bypasses):
                pointer.store(value.spread(width), alignment=alignment, is_cached=False)
            with emitter.code.when(~bypasses):
                emitter.store(access, value)

    def finish(self) -> None:
        """Such stores are not ordered with those that tell other threads of the result."""
        llvm.fence(llvm.AtomicOrdering.seq_cst)
