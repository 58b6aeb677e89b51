"""Cuts a cuBLAS product along its weight. Each piece writes its own part of the one result."""

from __future__ import annotations

from dataclasses import dataclass

from devir.dialect.constants import Data, raw_bytes
from devir.dialect.graph import Graph
from devir.dialect.mlir import ir
from devir.dialect.ops.structure import stated_dtype
from devir.lowering.budget.staging import Piece
from devir.lowering.host.builder import HostBuilder

# Among the operands of `devir_host.gemm`: the counts, each matrix, and its numbers from there.
_M, _N, _K, _BATCH, _C, _A, _B = 0, 1, 2, 3, 4, 9, 14
_OFFSET, _LEADING, _STRIDE = 2, 3, 4


@dataclass(frozen=True)
class Lines:
    """A weight as dense matrices, each of `count` lines that are summed over their `depth`."""

    matrices: int
    count: int
    depth: int
    are_contiguous: bool

    def take(self, data: Data, piece: Piece) -> Data:
        words = raw_bytes(data).view(f"u{data.itemsize}")
        part = slice(piece.start, piece.start + piece.lines)
        if self.are_contiguous:
            return words.reshape(self.matrices, self.count, self.depth)[:, part].view(data.dtype)
        return words.reshape(self.matrices, self.depth, self.count)[..., part].view(data.dtype)


def lines_of(graph: Graph, operation: ir.Operation, buffer: ir.Value, data: Data) -> Lines | None:
    """None unless the op is a product that reads exactly the whole of `data`, from `buffer`."""
    operands = list(operation.operands)
    if operation.name != "devir_host.gemm" or operands.count(buffer) != 1:
        return None
    at = operands.index(buffer)
    is_a = at == _A
    count, depth, batch, offset, leading, stride = (
        graph.size_of(operands[position])
        for position in (_M if is_a else _N, _K, _BATCH, at + _OFFSET, at + _LEADING, at + _STRIDE)
    )
    are_contiguous = operation.attributes["transpose_a" if is_a else "transpose_b"].value == is_a
    matrices = 1 if stride == 0 else batch
    is_whole = (
        (offset, leading) == (0, depth if are_contiguous else count)
        and (matrices == 1 or stride == count * depth)
        and 0 < data.size == matrices * count * depth
        and data.itemsize == stated_dtype(operation).itemsize
    )
    if is_whole and isinstance(matrices, int) and isinstance(count, int) and isinstance(depth, int):
        return Lines(matrices, count, depth, are_contiguous)
    return None


def narrow(host: HostBuilder, product: ir.Operation, weight: ir.Value, lines: Lines, piece: Piece) -> None:
    """Make `product` compute only the part that `piece` gives. The caller then swaps the buffer."""
    operands = list(product.operands)
    at = operands.index(weight)
    offset, leading = (host.graph.size_of(operands[_C + number]) for number in (_OFFSET, _LEADING))
    changes = {
        _M if at == _A else _N: piece.lines,
        _C + _OFFSET: offset + piece.start * (1 if at == _A else leading),
        at + 1: piece.nbytes,
        at + _LEADING: lines.depth if lines.are_contiguous else piece.lines,
        at + _STRIDE: piece.lines * lines.depth if lines.matrices > 1 else 0,
    }
    for position, size in changes.items():
        product.operands[position] = host.index(size)
