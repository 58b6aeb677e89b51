"""The kernel for a fusion without reductions that reads an input across the grain of its result.

It goes through squares with the side of a vector, and turns those inputs in registers.
"""

from __future__ import annotations

import functools

from devir.dialect.symbolic import sizes
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.work import Grid, Work
from devir.lowering.codegen.emitter import Emitter, stride_of
from devir.lowering.codegen.loop_nest import Loop, LoopNest
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.access import Access


class TransposeKernel:
    """`turned` are the loads that are consecutive along `down` and not along the innermost loop."""

    def __init__(self, nest: LoopNest, down: Loop, turned: list[Access], module: KernelModule) -> None:
        self.nest, self.down, self.turned, self.module = nest, down, turned, module
        self.side = module.target.lanes()
        self.strip = sizes.Counter("strip", sizes.ceildiv(down.extent, self.side))
        others = [loop for loop in nest.outer[:-1] if loop is not down]
        self.grid = Grid([*others, Loop(self.strip, self.strip.extent)], nest.outer[-1], self.side)

    @staticmethod
    def choose(nest: LoopNest, module: KernelModule) -> TransposeKernel | None:
        def is_long(loop: Loop) -> bool:
            return 2 * sizes.example(loop.extent) >= module.target.lanes()

        if len(nest.sweeps) > 1 or not nest.outer or not is_long(nest.outer[-1]):
            return None
        for down in filter(is_long, reversed(nest.outer[:-1])):
            turned = [
                access
                for access in filter(nest.is_load, nest.order)
                if not access.guards and not access.looks_up
                if stride_of(offset := access.offset(nest.graph), down.counter) == 1
                and stride_of(offset, nest.outer[-1].counter) not in (0, 1)
            ]
            if turned:
                return TransposeKernel(nest, down, turned, module)
        return None

    @property
    def work(self) -> Work:
        return Work(self.grid.items, self.side * (self.nest.cost(self.nest.order) + 8 * len(self.turned)))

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
        for access in self.turned:
            source = emitter.inputs[access.value]
            columns, squares[access] = stack(source.dtype), stack(source.dtype)
            with code.loop(0, (emitter.integer(across.extent) - left).least(side)) as column:
                at = emitter.inner({across.counter: left + column}).along(self.down.counter, top, side, mask)
                (columns + column * side).store(at.load(source, access))
            tiles.transpose(self.module, side, columns, side, squares[access], side)
        with code.loop(0, height) as row:
            at = emitter.inner({self.down.counter: top + row})
            at.known.update({access: (square + row * side).load(side) for access, square in squares.items()})
            at.store(self.nest.root, at.element(self.nest.root))
