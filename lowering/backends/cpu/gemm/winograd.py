"""3x3 convolution by Winograd's F(2x2, 3x3), which takes 16 multiplications where the direct way takes 36.

A work item is a block of 2x2 output tiles and a panel of output channels. The block's inputs are transformed
once, onto the stack; 16 GEMMs follow; and their results are transformed back into the epilogue.
The transforms would make NaN of an infinity, so a tile that is not finite is computed again directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import Data
from devir.dialect.definition.access import Access, unflatten
from devir.dialect.graph import Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import WinogradConvolution
from devir.dialect.ops.views import Relayout
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cpu.function import CpuFunctionBuilder
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.gemm.packing import channels_last
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.cpu.work import WorkItems, runs, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.function import Buffer, Parameter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# With fewer channels the transforms cost more than they save, and with fewer tiles the larger weights do.
MIN_CHANNELS, MAX_CHANNELS, MIN_TILES = 16, 512, 12
# A block's transformed inputs take 64 bytes of stack for each of these.
BLOCK_ELEMENTS, MAX_BLOCK = 18 * MAX_CHANNELS, 36


def _suits(op: Convolution, x: Array, weight: Array) -> bool:
    outputs, channels, *sides = map(sizes.example, weight.shape)
    return (
        (sides, op.stride, op.dilation, op.groups, x.dtype) == ([3, 3], (1, 1), (1, 1), 1, DType.float32)
        and min(outputs, channels) >= MIN_CHANNELS
        and channels <= MAX_CHANNELS
        and sizes.example(x.type.numel) >= 4 * MIN_TILES * channels
    )


def _transformed(weight: Data, width: int) -> Data:
    """`[panels, 16, channels, width]`, made a panel at a time so that little else is in memory."""
    outputs, channels, _, _ = weight.shape
    panels = np.zeros((-(-outputs // width), 16, channels, width), np.float32)
    for panel, first in zip(panels, range(0, outputs, width), strict=True):
        taps = np.ascontiguousarray(weight[first : first + width].transpose(2, 3, 1, 0))
        with np.errstate(all="ignore"):
            square = _both_ways(lambda a, b, c: (a, (a + c + b) * 0.5, (a + c - b) * 0.5, c), taps)
        for plane, values in zip(panel, itertools.chain(*square), strict=True):
            plane[:, : values.shape[1]] = values
    return panels


def _both_ways(transform: Any, square: Any) -> list[Any]:
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


class WinogradKernel(CpuKernel, name="winograd"):
    computes, prepares, takes_epilogue = (WinogradConvolution,), (Convolution,), True

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        op, (x, weight), data = node.op, inputs_of(builder, node), builder.data_of(node.inputs[1])
        assert isinstance(op, Convolution)
        if data is None or not _suits(op, x, weight):
            return None
        panels = _transformed(data, tiles.panel_width(target_of(builder.graph.function), x.dtype, len(data)))
        if not all(np.isfinite(panel).all() for panel in panels):
            return None
        packed = builder.derived_constant(panels, weight.value)
        result = builder.emit(WinogradConvolution(op.padding, len(data)), channels_last(x), packed)
        return builder.emit(Relayout((0, 3, 1, 2)), result)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        anchor = self.anchor
        assert isinstance(anchor.op, WinogradConvolution)
        self.op = anchor.op
        self.panels, _, self.channels, self.width = fusion.graph.type_of(anchor.inputs[1]).extents
        batch, height, breadth, outputs = anchor.type.shape
        grid = (batch, sizes.ceildiv(height, 2), sizes.ceildiv(breadth, 2))
        self.tile = Counter("tile", sizes.product(grid))
        self.image, self.top, self.left = unflatten(self.tile.expr, grid)
        self.channel, self.output = Counter("channel", self.channels), Counter("output", outputs)
        self.lanes = self.target.lanes()
        self.tile_rows = tiles.choose_rows(schedule, tiles.tile_rows(self.target, DType.float32, self.width))
        schedule.choose("tile_columns", self.width)  # The packed weight fixes it.
        most = min(BLOCK_ELEMENTS // self.channels, MAX_BLOCK)
        self.block = schedule.choose("tiles_per_block", most, range(1, most + 1))
        self.blocks = sizes.ceildiv(self.tile.extent, self.block)
        self.row_stride = -(-self.channels // self.lanes) * self.lanes
        # The extra vector keeps the 16 planes out of each other's cache sets.
        self.input_plane = self.block * self.row_stride + self.lanes
        self.sum_plane = self.block * self.width + self.lanes

    @property
    def work(self) -> WorkItems:
        return WorkItems(self.blocks * self.panels, self.block * self.channels * self.width)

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
            operands = tiles.Operands(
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
                self.module, height, range(1, self.tile_rows + 1), self.width, DType.float32, operands
            )

    def _finish(self, emitter: Emitter, sums: Pointer, panel: Value) -> None:
        code, first = emitter.code, panel * self.width
        pixels = code.stack(DType.float32, 4 * self.width)
        total = code.variable(code.constant(0, DType.float32).spread(self.lanes))
        with code.loop(0, self.width, self.lanes) as column:
            planes = [(sums + (column + plane * self.sum_plane)).load(self.lanes) for plane in range(16)]
            square = _both_ways(
                lambda a, b, c, d: (a + b + c, b - c - d), [planes[at : at + 4] for at in (0, 4, 8, 12)]
            )
            for corner, value in enumerate(value for row in square for value in row):
                (pixels + (column + corner * self.width)).store(value)
            total.set(total.get() + ((square[0][0] + square[0][1]) + (square[1][0] + square[1][1])))
        with code.when((total.get() - total.get()).ne(0).any()):
            self._compute_directly(emitter, panel, pixels)
        _, height, breadth, outputs = self.anchor.type.shape
        row, column_counter = Counter("row", height), Counter("column", breadth)
        root = self.fusion.root_access((self.image, row.expr, column_counter.expr, self.output.expr))
        with code.loop(0, 4) as pixel:
            y, x = emitter.integer(2 * self.top) + (pixel >> 1), emitter.integer(2 * self.left) + (pixel & 1)

            def finish(at: Emitter) -> None:
                value = (pixels + (pixel * self.width + at.bound[self.output] - first)).load(at.width)
                at.store_epilogue(root, value)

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

    def _compute_directly(self, emitter: Emitter, panel: Value, pixels: Pointer) -> None:
        """One copy of the code serves all kernels."""
        name, numbers = f"winograd_direct_{self.lanes}", Buffer(DType.float32)
        if name not in self.module:
            parameters: list[Parameter] = [numbers] * 3 + [DType.int64] * 6
            with self.module.function(name, parameters, inline=False) as code:
                _direct_tile(code, self.lanes)
        x, weight = (emitter.inputs[value] for value in self.anchor.inputs)
        _, height, breadth, _ = emitter.graph.type_of(self.anchor.inputs[0]).shape
        x += emitter.integer(self.image * height * breadth * self.channels)
        top, left = 2 * self.top - self.op.padding[0], 2 * self.left - self.op.padding[1]
        geometry = map(emitter.integer, (height, breadth, top, left, self.channels, self.width))
        emitter.code.call(name, x, weight + panel * (16 * self.channels * self.width), pixels, *geometry)


def _direct_tile(code: CpuFunctionBuilder, lanes: int) -> None:
    """On each side, taps 0 and 2 are the transformed weight's 0 and 3, and tap 1 is its 1 less its 2."""
    image, panel, pixels, height, breadth, top, left, channels, width = code.arguments
    with code.loop(0, 4) as pixel, code.loop(0, width, lanes) as column:
        total = code.variable(code.constant(0, DType.float32).spread(lanes))
        with code.loop(0, 9) as tap:
            down, across = tap // 3, tap % 3
            y, x = top + (pixel >> 1) + down, left + (pixel & 1) + across
            with (
                code.when((y >= 0) & (y < height) & (x >= 0) & (x < breadth)),
                code.loop(0, channels) as channel,
            ):

                def load(i: Value, j: Value) -> Value:
                    return (panel + (((i * 4 + j) * channels + channel) * width + column)).load(lanes)

                def undone(at: Value, plane: Callable[[Value], Value]) -> Value:
                    return plane(at + (at >> 1)) - at.eq(1).where(plane(code.integer(2)), 0.0)

                weight = undone(down, lambda i: undone(across, lambda j: load(i, j)))
                total.set(weight.fma(image[(y * breadth + x) * channels + channel], total.get()))
        (pixels + (pixel * width + column)).store(total.get())
