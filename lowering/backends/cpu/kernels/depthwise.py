"""Convolution in which each channel reads only itself, or a group that fits in a vector.

Vectors run along the channels. A work item is a few neighbouring pixels, whose windows overlap, so each input
is loaded once for all of them.
"""

from __future__ import annotations

import functools

from devir.dialect.builders.array import Array
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.convolution import Convolution, DepthwiseConvolution
from devir.dialect.ops.views import Relayout
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.lowering.backends.cpu.function import CpuFunctionBuilder, KernelModule
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.target import Target
from devir.lowering.backends.cpu.work import Work, runs, vector_loop
from devir.lowering.codegen.emitter import Emitter, stride_of
from devir.lowering.codegen.function import Buffer, Parameter
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.access import Access, counters_in, view_chain
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# A line of the window is unrolled, and the addresses of all that an item reads are kept on the stack.
MAX_SIDE, MAX_SPAN = 32, 160
# Of an item. Fewer pixels would not hide the latency of their sums.
PIXELS, CHANNELS = (8, 7, 6), 256
MIN_CHANNELS, MAX_GROUP = 4, 8


def suits(target: Target, op: Convolution, x: Array, weight: Array) -> bool:
    outputs, group, *sides = weight.shape
    if not (x.dtype.is_float and x.rank <= 4 and isinstance(group, int) and 0 < group <= MAX_GROUP):
        return False
    if outputs != op.groups * group or op.groups < MIN_CHANNELS or target.lanes(x.dtype) % group:
        return False
    span = max(PIXELS) * op.stride[-1] + sizes.example(sides[-1]) * op.dilation[-1]
    return span <= MAX_SPAN and max(map(sizes.example, sides)) * group <= MAX_SIDE


def pack(op: Convolution, x: Array, weight: Array) -> Array:
    builder, rank = x.builder, x.rank
    x, weight = x.permute(0, *range(2, rank), 1), weight.permute(*range(2, rank), 1, 0)
    if rank == 3:
        x, op = x.unsqueeze(1), Convolution((1, *op.stride), (0, *op.padding), (1, *op.dilation))
    taps = weight.reshape((1, *weight.shape)[-4:]).cast(x.dtype.compute)
    result = builder.emit(DepthwiseConvolution(op.stride, op.padding, op.dilation), x, taps)
    result = result.reshape(result.shape[0], *result.shape[1 - rank :])
    return builder.emit(Relayout((0, rank - 1, *range(1, rank - 1))), result)


def reads_in_place(graph: Graph, node: Node, position: int) -> bool:
    if position == 1:
        return False
    shape = graph.type_of(node.inputs[0]).shape
    *_, channel = counters = [Counter(f"i{dim}", size) for dim, size in enumerate(shape)]
    *_, stored = view_chain(graph, Access(node.inputs[0], tuple(at.expr for at in counters)), padded=True)
    return stride_of(stored.offset(graph), channel) == 1 and channel not in counters_in(stored.guards)


class DepthwiseKernel:
    def __init__(self, fusion: Fusion, anchor: Node, module: KernelModule) -> None:
        op = anchor.op
        assert isinstance(op, DepthwiseConvolution)
        self.module, self.anchor, self.op = module, anchor, op
        x, weight = map(fusion.graph.type_of, anchor.inputs)
        self.lines, self.side, self.group, self.channels = weight.extents
        self.stored, self.lanes = x.dtype, max(module.target.lanes(x.dtype), self.group)
        batch, height, breadth, _ = anchor.type.shape
        self.pixels = min(PIXELS, key=lambda count: -(-sizes.example(breadth) // count) * count)
        self.pixels = int(min(self.pixels, max(sizes.interval(breadth)[1], 1)))
        self.chunk = min(CHANNELS, -(-self.channels // self.lanes) * self.lanes)
        span = (self.pixels - 1) * op.stride[1] + (self.side - 1) * op.dilation[1] + 1
        self.table_stride = -(-span // tiles.MAX_ROWS) * tiles.MAX_ROWS

        self.image, self.y, self.x = Counter("image", batch), Counter("y", height), Counter("x", breadth)
        self.block = Counter("block", sizes.ceildiv(breadth, self.pixels))
        self.line, self.column = Counter("line", self.lines), Counter("column", span)
        self.channel = Counter("channel", self.channels)
        row = self.y.expr * op.stride[0] + self.line.expr * op.dilation[0] - op.padding[0]
        column = self.block.expr * (self.pixels * op.stride[1]) + self.column.expr - op.padding[1]
        inside = (row, x.shape[1] - 1 - row, column, x.shape[2] - 1 - column)
        index = (self.image.expr, row, column, self.channel.expr)
        self.input = fusion.stored(Access(anchor.inputs[0], ()).moved(anchor.inputs[0], index, *inside))
        result = (self.image.expr, self.y.expr, self.x.expr, self.channel.expr)
        self.root = Access(fusion.root.result, fusion.root_index(anchor, result))
        self.extents = [batch, height, -(-self.channels // self.chunk), self.block.extent]

    @property
    def work(self) -> Work:
        cost = (self.lines * self.side * self.group + 4) * self.pixels * self.chunk // self.lanes
        return Work(sizes.product(self.extents), cost)

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        code = emitter.code
        table = code.stack(DType.int64, self.lines * self.table_stride)
        sums = code.stack(self.stored.compute, self.pixels * self.chunk)
        zeros = tiles.zeros(code, self.stored, self.chunk)
        with (
            runs(emitter, begin, end, self.extents) as ((image, y, chunk), start, stop),
            code.loop(start, stop) as block,
        ):
            first = chunk * self.chunk
            last = (first + self.chunk).least(self.channels)
            emitter = emitter.inner({self.image: image, self.y: y, self.block: block})
            with code.loop(0, self.lines) as line, code.loop(0, self.table_stride, tiles.MAX_ROWS) as column:
                at = emitter.inner({self.line: line, self.channel: first})
                addresses = tiles.addresses(at.along(self.column, column, tiles.MAX_ROWS), self.input, zeros)
                (table + (line * self.table_stride + column)).store(addresses)
            weights = emitter.inputs[self.anchor.inputs[1]] + first
            code.call(self._function(), table, self.lines, weights, self.channels, last - first, sums)
            left = block * self.pixels
            with code.loop(0, (emitter.integer(self.x.extent) - left).least(self.pixels)) as pixel:
                finish = functools.partial(self._finish, sums + (pixel * self.chunk - first))
                at = emitter.inner({self.x: left + pixel})
                vector_loop(at, self.channel, first, last, self.lanes, self.channels, finish)

    def _finish(self, sums: Pointer, emitter: Emitter) -> None:
        emitter.supplied = {self.anchor.result: (sums + emitter.bound[self.channel]).load(emitter.width)}
        emitter.store(self.root, emitter.element(self.root))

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
        table, lines, weights, channels, count, sums = code.arguments
        dtype, lanes = self.stored.compute, self.lanes
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.side):
                column = pixel * self.op.stride[1] + tap * self.op.dilation[1]
                readers.setdefault(column, []).append((pixel, tap))
        with code.loop(0, count, lanes) as channel:
            mask = code.first_lanes(count - channel, lanes) if ragged else None
            totals = [code.variable(code.constant(0, dtype).spread(lanes)) for _ in range(self.pixels)]
            with code.loop(0, lines) as line:
                for member in range(self.group):
                    rows = ((line * self.side + tap) * self.group + member for tap in range(self.side))
                    taps = [(weights + (row * channels + channel)).load(lanes, mask) for row in rows]
                    sources = [lane - lane % self.group + member for lane in range(lanes)]
                    for column in sorted(readers):
                        start = Pointer.at(table[line * self.table_stride + column], self.stored)
                        value = (start + channel).load(lanes, mask).cast(dtype)
                        value = value.shuffle(value, sources)
                        for pixel, tap in readers[column]:
                            totals[pixel].set(value.fma(taps[tap], totals[pixel].get()))
            for pixel, total in enumerate(totals):
                (sums + (channel + pixel * self.chunk)).store(total.get())
