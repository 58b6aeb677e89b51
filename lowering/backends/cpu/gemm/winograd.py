"""3x3 convolution by Winograd's F(2x2, 3x3), which takes 16 multiplications where the direct way takes 36.

A work item is a block of 2x2 output tiles and a panel of output channels. The block's inputs are transformed
once, onto the stack; 16 matrix products follow; and their results are transformed back into the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.graph import Node
from devir.dialect.ops.convolution import Convolution, WinogradConvolution
from devir.dialect.ops.views import Relayout, unflatten
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.target import Target
from devir.lowering.backends.cpu.work import Work, runs, vector_loop
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.access import Access
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# With fewer channels the transforms cost more than they save, and with fewer tiles the larger weights do.
MIN_CHANNELS, MAX_CHANNELS, MIN_TILES = 16, 512, 12
# A block's transformed inputs take 64 bytes of stack for each of these.
BLOCK_ELEMENTS, MAX_BLOCK = 18 * MAX_CHANNELS, 36


def suits(op: Convolution, x: Array, weight: Array) -> bool:
    outputs, channels, *sides = map(sizes.example, weight.shape)
    return (
        (sides, op.stride, op.dilation, op.groups, x.dtype) == ([3, 3], (1, 1), (1, 1), 1, DType.float32)
        and min(outputs, channels) >= MIN_CHANNELS
        and channels <= MAX_CHANNELS
        and sizes.example(x.type.numel) >= 4 * MIN_TILES * channels
        and x.builder.data_of(weight.value) is not None
    )


def pack(target: Target, op: Convolution, x: Array, weight: Array) -> Array:
    builder, (outputs, channels, _, _) = x.builder, weight.shape
    weight = weight.permute(2, 3, 1, 0)
    for dim in (0, 1):
        a, b, c = (weight.narrow(dim, at, 1) for at in range(3))
        weight = builder.concat([a, (a + c + b) * 0.5, (a + c - b) * 0.5, c], dim)
    width = tiles.panel_width(target, x.dtype, outputs)
    panels = weight.pad(3, 0, -outputs % width).reshape(16, channels, -1, width).permute(2, 0, 1, 3)
    result = builder.emit(
        WinogradConvolution(op.padding, sizes.example(outputs)), x.permute(0, 2, 3, 1), panels
    )
    return builder.emit(Relayout((0, 3, 1, 2)), result)


def _both_ways(transform: Any, square: Sequence[Sequence[Value]]) -> list[Sequence[Value]]:
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


class WinogradKernel:
    def __init__(self, fusion: Fusion, anchor: Node, module: KernelModule) -> None:
        assert isinstance(anchor.op, WinogradConvolution)
        self.fusion, self.module, self.anchor, self.op = fusion, module, anchor, anchor.op
        self.panels, _, self.channels, self.width = fusion.graph.type_of(anchor.inputs[1]).extents
        batch, height, breadth, outputs = anchor.type.shape
        grid = (batch, sizes.ceildiv(height, 2), sizes.ceildiv(breadth, 2))
        self.tile = Counter("tile", sizes.product(grid))
        self.image, self.top, self.left = unflatten(self.tile.expr, grid)
        self.channel, self.output = Counter("channel", self.channels), Counter("output", outputs)
        self.lanes = module.target.lanes()
        self.tile_rows = tiles.tile_rows(module.target, DType.float32, self.width)
        self.block = min(BLOCK_ELEMENTS // self.channels, MAX_BLOCK)
        self.blocks = sizes.ceildiv(self.tile.extent, self.block)
        self.row_stride = -(-self.channels // self.lanes) * self.lanes
        # The extra vector keeps the 16 planes out of each other's cache sets.
        self.input_plane = self.block * self.row_stride + self.lanes
        self.sum_plane = self.block * self.width + self.lanes

    @property
    def work(self) -> Work:
        return Work(self.blocks * self.panels, self.block * self.channels * self.width)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code = emitter.code
        inputs, sums = (code.stack(DType.float32, 16 * plane) for plane in (self.input_plane, self.sum_plane))
        count, blocks = emitter.integer(self.tile.extent), emitter.integer(self.blocks)
        with runs(emitter, begin, end, [self.blocks, self.panels]) as ((block,), start, stop):
            first = block * count // blocks
            rows = (block + 1) * count // blocks - first
            with code.loop(0, rows) as row:
                self._transform_input(emitter.inner({self.tile: first + row}), inputs + row * self.row_stride)
            with code.loop(start, stop) as panel:
                self._multiply(emitter, inputs, rows, panel, sums)
                with code.loop(0, rows) as row:
                    self._finish(emitter.inner({self.tile: first + row}), sums + row * self.width, panel)

    def _transform_input(self, emitter: Emitter, target: Pointer) -> None:
        x = self.anchor.inputs[0]
        _, height, breadth, _ = emitter.graph.type_of(x).shape

        def read(at: Emitter, down: int, across: int) -> Value:
            row, column = (
                2 * self.top + down - self.op.padding[0],
                2 * self.left + across - self.op.padding[1],
            )
            index = (self.image, row, column, self.channel.expr)
            # A load outside the image gives 0, which is the padding.
            access = Access(x, ()).moved(x, index, row, height - 1 - row, column, breadth - 1 - column)
            return at.element(access).spread(at.width)

        def transform(at: Emitter) -> None:
            square = [[read(at, down, across) for across in range(4)] for down in range(4)]
            transformed = _both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), square)
            for plane, value in enumerate(value for row in transformed for value in row):
                (target + (at.bound[self.channel] + plane * self.input_plane)).store(value)

        start, stop = map(emitter.code.integer, (0, self.channels))
        vector_loop(emitter, self.channel, start, stop, self.lanes, self.channels, transform)

    def _multiply(self, emitter: Emitter, inputs: Pointer, rows: Value, panel: Value, sums: Pointer) -> None:
        code, size = emitter.code, self.channels * self.width
        table = code.stack(DType.int64, tiles.MAX_ROWS)
        count = (rows + self.tile_rows - 1) // self.tile_rows
        share = tiles.prefetch_share(self.width * 4, count)
        with code.loop(0, 16) as plane, code.loop(0, count) as number:
            first, right = (
                number * rows // count,
                emitter.inputs[self.anchor.inputs[1]] + (panel * 16 + plane) * size,
            )
            for row in range(self.tile_rows):
                table[row] = (inputs + (plane * self.input_plane + (first + row) * self.row_stride)).address()
            result = sums + (plane * self.sum_plane + first * self.width)
            upcoming = (right + size).to(DType.uint8) + number * share * self.channels
            product = tiles.Product(
                table,
                right,
                self.width,
                self.channels,
                result,
                self.width,
                upcoming=upcoming,
                upcoming_step=share,
            )
            height = (number + 1) * rows // count - first
            tiles.multiply_rows(
                self.module, height, range(1, self.tile_rows + 1), self.width, DType.float32, product
            )

    def _finish(self, emitter: Emitter, sums: Pointer, panel: Value) -> None:
        code, first = emitter.code, panel * self.width
        pixels = code.stack(DType.float32, 4 * self.width)
        with code.loop(0, self.width, self.lanes) as column:
            planes = [(sums + (column + plane * self.sum_plane)).load(self.lanes) for plane in range(16)]
            square = _both_ways(
                lambda a, b, c, d: (a + b + c, b - c - d), [planes[at : at + 4] for at in (0, 4, 8, 12)]
            )
            for corner, value in enumerate(value for row in square for value in row):
                (pixels + (column + corner * self.width)).store(value)
        _, height, breadth, outputs = self.anchor.type.shape
        row, column_counter = Counter("row", height), Counter("column", breadth)
        index = self.fusion.root_index(
            self.anchor, (self.image, row.expr, column_counter.expr, self.output.expr)
        )
        root = Access(self.fusion.root.result, index)
        with code.loop(0, 4) as pixel:
            y, x = emitter.integer(2 * self.top) + (pixel >> 1), emitter.integer(2 * self.left) + (pixel & 1)

            def finish(at: Emitter) -> None:
                value = (pixels + (pixel * self.width + at.bound[self.output] - first)).load(at.width)
                at.supplied = {self.anchor.result: value}
                at.store(root, at.element(root))

            with code.when((y < emitter.integer(height)) & (x < emitter.integer(breadth))):
                stop = (first + self.width).least(emitter.integer(outputs))
                vector_loop(
                    emitter.inner({row: y, column_counter: x}),
                    self.output,
                    first,
                    stop,
                    self.lanes,
                    outputs,
                    finish,
                )
