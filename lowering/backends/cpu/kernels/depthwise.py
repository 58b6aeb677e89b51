"""Convolution in which each channel reads only itself, or a group that fits in a vector.

Vectors run along the channels. A work item is a few neighbouring pixels, whose windows overlap, so each input
is loaded once for all of them.
"""

from __future__ import annotations

import functools

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import convert
from devir.dialect.definition.access import Access, counters_in, stride_of
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import DepthwiseConvolution
from devir.dialect.ops.views import Relayout
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cpu.function import CpuFunctionBuilder
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.backends.cpu.work import WorkItems, runs, vector_loop
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.function import Buffer, Parameter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# A row of the window is unrolled, and the addresses of all that an item reads are kept on the stack.
MAX_SIDE, MAX_SPAN = 32, 160
# Of an item. Fewer pixels would not hide the latency of their sums.
PIXELS, CHANNELS = (8, 7, 6), 256
MIN_CHANNELS, MAX_GROUP = 4, 8


def _suits(target: Target, op: Convolution, x: Array, weight: Array) -> bool:
    outputs, group, *sides = weight.shape
    if not (x.dtype.is_float and x.rank <= 4 and isinstance(group, int) and 0 < group <= MAX_GROUP):
        return False
    if outputs != op.groups * group or op.groups < MIN_CHANNELS or target.lanes(x.dtype) % group:
        return False
    span = max(PIXELS) * op.stride[-1] + sizes.example(sides[-1]) * op.dilation[-1]
    return span <= MAX_SPAN and max(map(sizes.example, sides)) * group <= MAX_SIDE


def _pack(op: Convolution, x: Array, weight: Array) -> Array:
    builder, rank = x.builder, x.rank
    if weight.dtype is not x.dtype.compute and (data := builder.data_of(weight.value)) is not None:
        # The kernel wants its few taps in the compute type, and folding would not widen them.
        weight = builder.derived_constant(convert(data, x.dtype.compute), weight.value)
    x, weight = x.permute(0, *range(2, rank), 1), weight.permute(*range(2, rank), 1, 0)
    if rank == 3:
        x, op = x.unsqueeze(1), Convolution((1, *op.stride), (0, *op.padding), (1, *op.dilation))
    taps = weight.reshape((1, *weight.shape)[-4:]).cast(x.dtype.compute)
    result = builder.emit(DepthwiseConvolution(op.stride, op.padding, op.dilation), x, taps)
    result = result.reshape(result.shape[0], *result.shape[1 - rank :])
    return builder.emit(Relayout((0, rank - 1, *range(1, rank - 1))), result)


class DepthwiseKernel(CpuKernel, name="depthwise"):
    computes, prepares, takes_epilogue = (DepthwiseConvolution,), (Convolution,), True

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        op, (x, weight) = node.op, inputs_of(builder, node)
        assert isinstance(op, Convolution)
        return _pack(op, x, weight) if _suits(target_of(builder.graph.function), op, x, weight) else None

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        if position == 1:
            return False
        shape = graph.type_of(anchor.inputs[0]).shape
        *_, channel = counters = [Counter(f"i{dim}", size) for dim, size in enumerate(shape)]
        *_, stored = graph.view_chain(
            Access(anchor.inputs[0], tuple(at.expr for at in counters)), padded=True
        )
        return stride_of(stored.offset(graph), channel) == 1 and channel not in counters_in(stored.guards)

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        anchor, op = self.anchor, self.anchor.op
        assert isinstance(op, DepthwiseConvolution)
        self.op = op
        x, weight = map(fusion.graph.type_of, anchor.inputs)
        self.window_rows, self.side, self.group, self.channels = weight.extents
        self.stored, self.lanes = x.dtype, max(self.target.lanes(x.dtype), self.group)
        batch, height, breadth, _ = anchor.type.shape
        self.pixels = min(PIXELS, key=lambda count: -(-sizes.example(breadth) // count) * count)
        self.pixels = int(min(self.pixels, max(sizes.interval(breadth)[1], 1)))
        self.pixels = schedule.choose("pixels", self.pixels, range(1, max(PIXELS) + 1))
        self.chunk = min(CHANNELS, -(-self.channels // self.lanes) * self.lanes)
        span = (self.pixels - 1) * op.stride[1] + (self.side - 1) * op.dilation[1] + 1
        self.table_stride = -(-span // tiles.MAX_ROWS) * tiles.MAX_ROWS

        self.image, self.y, self.x = Counter("image", batch), Counter("y", height), Counter("x", breadth)
        self.block = Counter("block", sizes.ceildiv(breadth, self.pixels))
        self.window_row, self.column = Counter("window_row", self.window_rows), Counter("column", span)
        self.channel = Counter("channel", self.channels)
        row = self.y.expr * op.stride[0] + self.window_row.expr * op.dilation[0] - op.padding[0]
        column = self.block.expr * (self.pixels * op.stride[1]) + self.column.expr - op.padding[1]
        inside = (row, x.shape[1] - 1 - row, column, x.shape[2] - 1 - column)
        index = (self.image.expr, row, column, self.channel.expr)
        self.input = fusion.stored(Access(anchor.inputs[0], ()).moved(anchor.inputs[0], index, *inside))
        result = (self.image.expr, self.y.expr, self.x.expr, self.channel.expr)
        self.root = fusion.root_access(result)
        self.extents = [batch, height, -(-self.channels // self.chunk), self.block.extent]

    @property
    def work(self) -> WorkItems:
        cost = (self.window_rows * self.side * self.group + 4) * self.pixels * self.chunk // self.lanes
        return WorkItems(sizes.product(self.extents), cost)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code = emitter.code
        table = code.stack(DType.int64, self.window_rows * self.table_stride)
        sums = code.stack(self.stored.compute, self.pixels * self.chunk)
        zeros = tiles.zeros(code, self.stored, self.chunk)
        with (
            runs(emitter, begin, end, self.extents) as ((image, y, chunk), start, stop),
            code.loop(start, stop) as block,
        ):
            first = chunk * self.chunk
            last = (first + self.chunk).least(self.channels)
            emitter = emitter.inner({self.image: image, self.y: y, self.block: block})
            with (
                code.loop(0, self.window_rows) as window_row,
                code.loop(0, self.table_stride, tiles.MAX_ROWS) as column,
            ):
                at = emitter.inner({self.window_row: window_row, self.channel: first})
                addresses = tiles.addresses(at.along(self.column, column, tiles.MAX_ROWS), self.input, zeros)
                (table + (window_row * self.table_stride + column)).store(addresses)
            weights = emitter.inputs[self.anchor.inputs[1]] + first
            code.call(self._function(), table, self.window_rows, weights, self.channels, last - first, sums)
            left = block * self.pixels
            with code.loop(0, (emitter.integer(self.x.extent) - left).least(self.pixels)) as pixel:
                finish = functools.partial(self._finish, sums + (pixel * self.chunk - first))
                at = emitter.inner({self.x: left + pixel})
                vector_loop(at, self.channel, first, last, self.lanes, self.channels, finish)

    def _finish(self, sums: Pointer, emitter: Emitter) -> None:
        emitter.store_epilogue(self.root, (sums + emitter.bound[self.channel]).load(emitter.width))

    def _function(self) -> str:
        """One copy serves all kernels of this geometry."""
        ragged = self.channels % self.lanes != 0
        steps = self.op.stride[1], self.op.dilation[1]
        geometry = self.pixels, self.side, self.group, *steps, self.chunk, int(ragged)
        name = f"depthwise_{'_'.join(map(str, geometry))}_{self.stored}"
        if name not in self.module:
            numbers, word = Buffer(self.stored.compute), DType.int64
            parameters: list[Parameter] = [Buffer(word), word, numbers, word, word, numbers]
            with self.module.function(name, parameters, inline=False) as code:
                self._sum_windows(code, ragged)
        return name

    def _sum_windows(self, code: CpuFunctionBuilder, ragged: bool) -> None:
        table, window_rows, weights, channels, count, sums = code.arguments
        dtype, lanes = self.stored.compute, self.lanes
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.side):
                column = pixel * self.op.stride[1] + tap * self.op.dilation[1]
                readers.setdefault(column, []).append((pixel, tap))
        with code.loop(0, count, lanes) as channel:
            mask = code.first_lanes(count - channel, lanes) if ragged else None
            totals = [code.variable(code.constant(0, dtype).spread(lanes)) for _ in range(self.pixels)]
            with code.loop(0, window_rows) as window_row:
                for member in range(self.group):
                    rows = ((window_row * self.side + tap) * self.group + member for tap in range(self.side))
                    taps = [(weights + (row * channels + channel)).load(lanes, mask) for row in rows]
                    sources = [lane - lane % self.group + member for lane in range(lanes)]
                    for column in sorted(readers):
                        start = Pointer.at(table[window_row * self.table_stride + column], self.stored)
                        value = (start + channel).load(lanes, mask).cast(dtype)
                        value = value.shuffle(value, sources)
                        for pixel, tap in readers[column]:
                            totals[pixel].set(value.fma(taps[tap], totals[pixel].get()))
            for pixel, total in enumerate(totals):
                (sums + (channel + pixel * self.chunk)).store(total.get())
