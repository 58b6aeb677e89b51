"""The form in which the CPU's GEMMs take their inputs."""

from __future__ import annotations

import functools
import math

from devir.dialect.builders.array import Array
from devir.dialect.definition.access import (
    Access,
    Lookup,
    broadcast_index,
    counting,
    stride_of,
    unflatten,
)
from devir.dialect.graph import Graph, Node
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import PackedMatmul, PairedMatmul
from devir.dialect.ops.views import Stored
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.lowering.backends.cpu.gemm import tiles
from devir.lowering.backends.cpu.gemm.dots import dot_for
from devir.lowering.backends.cpu.target import Target
from devir.lowering.simplify.experts import gathered_matrices
from devir.runtime.dtypes import DType

# A segment of a row shorter than this is not worth the loop around it.
SHORT_SEGMENT = 16
# A GEMM with so many times fewer rows than columns is quicker to transpose than to pack.
LOPSIDED = 4
# With at most so many channels in and out, vectors run along the image instead.
FEW_CHANNELS = 3
# The segments' addresses, and the zeros that stand for padding, are kept on the stack.
MAX_SEGMENTS = 256
MAX_PADDED_SEGMENT = 8192


def pack_matmul(target: Target, a: Array, b: Array) -> Array:
    """`a @ b` in the compute type, in the form that leaves least to pack during a call."""
    rows = sizes.product(a.shape[:-1]) if b.rank == 2 else a.shape[-2]
    (depth, columns), wide = b.shape[-2:], a.dtype.compute
    if not a.dtype.is_float:
        return pack(target, a, b)
    if columns != 1 and (gathered := gathered_matrices(b)) and _is_weight(gathered[0]):
        table, chosen = gathered
        return pack(target, _widened(target, a, table, depth), table, chosen=chosen)
    is_transposed = b.builder.data_of(b.value) is None and _is_transposed(b)
    if columns == 1 or (rows == 1 and is_transposed):
        return (a.cast(wide).unsqueeze(-2) * b.cast(wide).transpose(-1, -2).unsqueeze(-3)).sum(-1)
    if is_transposed and LOPSIDED * sizes.example(rows) <= min(sizes.example(depth), sizes.example(columns)):
        # The left input is read where it lies, so the large one goes there.
        flat = a.reshape(rows, depth) if b.rank == 2 else a
        result = pack(target, b.transpose(-1, -2), flat.transpose(-1, -2)).transpose(-1, -2)
        return result.reshape(*a.shape[:-1], columns) if b.rank == 2 else result
    return pack(target, _widened(target, a, b, depth), b)


def _is_transposed(matrix: Array) -> bool:
    """Whether its columns are consecutive in memory, as those of `weight.T` are."""
    graph, index = matrix.builder.graph, counting("i", matrix.shape)
    *_, stored = graph.view_chain(Access(matrix.value, index))
    depth = sizes.as_atom(index[-2])
    return isinstance(depth, Counter) and stride_of(stored.offset(graph), depth) == 1


def pack(target: Target, a: Array, b: Array, segments: int = 1, chosen: Array | None = None) -> Array:
    """`a @ b`, or `a @ b[chosen]`, as a `packed_matmul` in the compute type."""
    if b.rank == 2 and a.rank > 2:
        rows = a.reshape(sizes.product(a.shape[:-1]), a.shape[-1])
        return pack(target, rows, b).reshape(*a.shape[:-1], b.shape[-1])
    segments = segments if segments <= MAX_SEGMENTS else 1
    op, panels = PackedMatmul(b.shape[-1], segments), panels_of(target, b)
    if a.dtype is DType.bfloat16 and _takes_pairs(target, b, sizes.floordiv(b.shape[-2], segments)):
        *outer, depth, width = panels.shape
        pairs = panels.reshape(*outer, sizes.floordiv(depth, 2), 2, width).transpose(-1, -2)
        op, panels = PairedMatmul(op.columns, segments), pairs.reshape(panels.shape)
    return a.builder.emit(op, a, panels, *([] if chosen is None else [chosen]), dtype=a.dtype.compute)


def panels_of(target: Target, b: Array) -> Array:
    *batch, depth, columns = b.shape
    width = tiles.panel_width(target, b.dtype, columns)
    count = sizes.ceildiv(columns, width)
    return b.pad(-1, 0, count * width - columns).reshape(*batch, depth, count, width).transpose(-3, -2)


def _is_weight(b: Array) -> bool:
    *_, stored = b.builder.graph.view_chain(Access(b.value, counting("i", b.shape)), padded=True)
    return b.builder.data_of(stored.value) is not None


def _takes_pairs(target: Target, b: Array, segment: Size) -> bool:
    """Only a weight is worth interleaving."""
    return (
        b.dtype is DType.bfloat16
        and dot_for(target, b.dtype) is not None
        and segment % 2 == 0
        and _is_weight(b)
    )


def _widened(target: Target, a: Array, b: Array, segment: Size) -> Array:
    """A 16-bit input that no dot product takes is widened once, rather than for each panel of a weight."""
    return a.cast(a.dtype.compute) if _is_weight(b) and not _takes_pairs(target, b, segment) else a


def pack_convolution(target: Target, op: Convolution, x: Array, weight: Array) -> Array:
    """The GEMM reads the windows where they lie, with the channels of each tap as a segment."""
    if sizes.at_most(x.shape[1], FEW_CHANNELS) and sizes.at_most(weight.shape[0], FEW_CHANNELS):
        return _filtered(op, x, weight)
    taps = [sizes.example(side) for side in weight.shape[2:]]
    if op.groups == 1 and weight.shape[1] % 2 == 1 and _takes_pairs(target, weight, 2):
        x, weight = x.pad(1, 0, 1), weight.pad(1, 0, 1)
    x = _widened(target, x, weight, weight.shape[1])
    if sizes.example(weight.shape[1]) < SHORT_SEGMENT and op.groups == op.dilation[-1] == 1:
        # With few channels, storing the padded input makes each row of a window one segment.
        multiply = functools.partial(pack, target, segments=math.prod(taps[:-1]))
        return op.decompose(x, weight, multiply, store=_stored)
    x = channels_last(x).permute(0, -1, *range(1, x.rank - 1))
    return op.decompose(x, weight, functools.partial(pack, target, segments=math.prod(taps)))


def channels_last(x: Array) -> Array:
    return _stored(x.permute(0, *range(2, x.rank), 1))


def _stored(x: Array) -> Array:
    return x.builder.emit(Stored(), x)


def _filtered(op: Convolution, x: Array, weight: Array) -> Array:
    """A sum over windows, with the channels first."""
    rank, wide = x.rank - 2, x.dtype.compute
    outputs, channels, *sides = weight.shape
    x = op.windowed(x, weight.type, 2, _stored)
    places = x.shape[2::2]
    x = x.reshape(x.shape[0], op.groups, 1, channels, *x.shape[2:])
    weight = weight.reshape(
        op.groups, outputs // op.groups, channels, *(n for side in sides for n in (1, side))
    )
    total = (x.cast(wide) * weight.cast(wide)).sum([3, *range(5, 5 + 2 * rank, 2)])
    return total.reshape(x.shape[0], outputs, *places).cast(wide)


class GemmIndices:
    """The counters of a `packed_matmul`, and where they lead in its inputs and its result."""

    def __init__(self, graph: Graph, node: Node) -> None:
        assert isinstance(node.op, PackedMatmul)
        *batch, rows, columns = node.type.shape
        left, right, *chosen = (graph.type_of(value).shape for value in node.inputs)
        self.batch, self.row = Counter("batch", sizes.product(batch)), Counter("row", rows)
        self.panel, self.column = Counter("panel", right[-3]), Counter("column", columns)
        self.segment = Counter("segment", node.op.segments)
        self.k = Counter(
            "k", sizes.floordiv(left[-1] if isinstance(left[-1], int) else right[-2], node.op.segments)
        )
        self.depth, self.lane = Counter("depth", right[-2]), Counter("lane", right[-1])
        outer = unflatten(self.batch.expr, tuple(batch))
        along_row = self.k.expr + (self.segment.expr * self.k.extent if node.op.segments > 1 else 0)
        self.left = Access(node.inputs[0], broadcast_index((*outer, self.row.expr, along_row), left))
        in_panel = (self.panel.expr, self.depth.expr, self.lane.expr)
        self.right = Access(node.inputs[1], broadcast_index((*outer, *in_panel), right))
        self.chosen = Access(node.inputs[2], broadcast_index(outer, chosen[0])) if chosen else None
        if self.chosen:
            self.right = Access(node.inputs[1], (Lookup(self.chosen, right[0]).expr, *in_panel))
        self.result = (*outer, self.row.expr, self.column.expr)
