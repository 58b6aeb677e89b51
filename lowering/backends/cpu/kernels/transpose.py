"""The kernel for a fusion without reductions that reads a transposed input.

It goes through squares with the side of a vector, and transposes those inputs in registers.
"""

from __future__ import annotations

import functools

from devir.dialect.definition.access import Access, stride_of
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.cpu.work import Grid, WorkItems
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop


def _transposed_loads(fusion: Fusion) -> tuple[Loop, list[Access]] | None:
    """A loop, and the loads that are consecutive along it and not along the innermost one."""
    nest, lanes = fusion.nest, target_of(fusion.graph.function).lanes()
    long = [loop for loop in nest.outer if 2 * sizes.example(loop.extent) >= lanes]
    if len(nest.inner_nests) > 1 or not long or long[-1] is not nest.outer[-1]:
        return None
    for down in reversed(long[:-1]):
        loads = [
            access
            for access in nest.loads
            if not access.guards and not access.looks_up
            if stride_of(offset := access.offset(nest.graph), down.counter) == 1
            and stride_of(offset, nest.outer[-1].counter) not in (0, 1)
        ]
        if loads:
            return down, loads
    return None


class TransposeKernel(CpuKernel, name="transpose"):
    @staticmethod
    def suits(fusion: Fusion) -> bool:
        return _transposed_loads(fusion) is not None

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        found = _transposed_loads(fusion)
        assert found is not None
        self.nest, (self.down, self.transposed) = fusion.nest, found
        self.side = schedule.choose("tile", self.target.lanes())
        self.strip = sizes.Counter("strip", sizes.ceildiv(self.down.extent, self.side))
        *others, across = (loop for loop in self.nest.outer if loop is not self.down)
        self.grid = Grid([*others, Loop(self.strip, self.strip.extent)], across, self.side)

    @property
    def work(self) -> WorkItems:
        return WorkItems(
            self.grid.items, self.side * (self.nest.cost(self.nest.order) + 8 * len(self.transposed))
        )

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        absorbed = {counter: emitter.code.integer(0) for loop in self.nest.outer for counter in loop.absorbed}
        self.grid.emit(emitter.inner(absorbed), begin, end, self._square)

    def _square(self, emitter: Emitter) -> None:
        code, side, across = emitter.code, self.side, self.nest.outer[-1]
        top, left = emitter.bound[self.strip] * side, emitter.bound[across.counter]
        height = (emitter.integer(self.down.extent) - top).least(side)
        mask = None if self.down.extent % side == 0 else code.first_lanes(height, side)
        stack = functools.partial(code.stack, count=side * side)
        squares = {}
        for access in self.transposed:
            source = emitter.inputs[access.value]
            columns, squares[access] = stack(source.dtype), stack(source.dtype)
            with code.loop(0, (emitter.integer(across.extent) - left).least(side)) as column:
                at = emitter.inner({across.counter: left + column}).along(self.down.counter, top, side, mask)
                (columns + column * side).store(at.load(source, access))
            tiles.transpose(self.module, side, columns, side, squares[access], side)
        with code.loop(0, height) as row:
            at = emitter.inner({self.down.counter: top + row})
            at.known.update({access: (square + row * side).load(side) for access, square in squares.items()})
            at.store_results(self.nest.root)
