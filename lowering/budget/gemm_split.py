"""Cuts a cuBLAS GEMM along its weight. Each piece writes its own part of the one result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from devir.dialect.constants import Data, raw_bytes
from devir.dialect.graph import Graph
from devir.dialect.host.ops import HostOp, LibraryCall
from devir.dialect.mlir import ir
from devir.dialect.symbolic.sizes import Size
from devir.lowering.budget.staging import Piece
from devir.lowering.host.builder import HostBuilder
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.cuda.libraries.matmul import LtMatmul
from devir.runtime.plan.routine import Span


@dataclass(frozen=True)
class Channels:
    """A weight as dense matrices, each of `count` output channels that are summed over their `depth`."""

    matrices: int
    count: int
    depth: int
    are_contiguous: bool

    def take(self, data: Data, piece: Piece) -> Data:
        words = raw_bytes(data).view(f"u{data.itemsize}")
        part = slice(piece.start, piece.start + piece.channels)
        if self.are_contiguous:
            return words.reshape(self.matrices, self.count, self.depth)[:, part].view(data.dtype)
        return words.reshape(self.matrices, self.depth, self.count)[..., part].view(data.dtype)


def channels_of(graph: Graph, op: HostOp, buffer: ir.Value, data: Data) -> Channels | None:
    """None unless the op is a GEMM that reads exactly the whole of `data`, from `buffer`, and no bias."""
    gemm = op.bound() if isinstance(op, LibraryCall) else None
    if not isinstance(gemm, Gemm) or op.operands().count(buffer) != 1:
        return None
    if isinstance(gemm, LtMatmul) and graph.size_of(gemm.bias.nbytes) != 0:
        return None
    if gemm.a.address == buffer:
        numbers, are_contiguous = (gemm.m, gemm.offset_a, gemm.lda, gemm.stride_a), gemm.transpose_a
    else:
        numbers, are_contiguous = (gemm.n, gemm.offset_b, gemm.ldb, gemm.stride_b), not gemm.transpose_b
    count, offset, leading, stride, depth, batch = map(graph.size_of, (*numbers, gemm.k, gemm.batch))
    matrices = 1 if stride == 0 else batch
    is_whole = (
        (offset, leading) == (0, depth if are_contiguous else count)
        and (matrices == 1 or stride == count * depth)
        and 0 < data.size == matrices * count * depth
        and data.itemsize == gemm.dtype.itemsize
    )
    if is_whole and isinstance(matrices, int) and isinstance(count, int) and isinstance(depth, int):
        return Channels(matrices, count, depth, are_contiguous)
    return None


def narrow(host: HostBuilder, call: ir.Operation, weight: ir.Value, channels: Channels, piece: Piece) -> None:
    """Make `call` compute only the part that `piece` gives. The caller then swaps the buffer."""
    gemm = LibraryCall.of(call).bound()
    count, part = host.index(piece.channels), Span(weight, host.index(piece.nbytes))
    leading = host.index(channels.depth if channels.are_contiguous else piece.channels)
    stride = host.index(piece.channels * channels.depth if channels.matrices > 1 else 0)
    step: Size
    if gemm.a.address == weight:
        gemm, step = replace(gemm, m=count, a=part, lda=leading, stride_a=stride), 1
    else:
        gemm, step = (
            replace(gemm, n=count, b=part, ldb=leading, stride_b=stride),
            host.graph.size_of(gemm.ldc),
        )
    offset = host.index(host.graph.size_of(gemm.offset_c) + piece.start * step)
    LibraryCall.calling(replace(gemm, offset_c=offset)).set_operands(call)
