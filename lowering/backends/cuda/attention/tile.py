"""How much of an attention one block of threads takes, and where that lies in its shared memory."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from devir.dialect.symbolic import sizes
from devir.lowering.backends.attention import AttentionIndices
from devir.lowering.backends.cuda.function import MAX_SHARED_BYTES, WARP
from devir.lowering.backends.cuda.gemm.mma import MMA_DEPTH, MMA_ROWS
from devir.lowering.backends.cuda.gemm.operands import SharedTile
from devir.runtime.dtypes import DType

MAX_HEAD_SIZE = 256
# `load_matrices` gives two fragments of a right input at once, which have so many columns.
PAIR_COLUMNS = 16
# A lane has the registers for the results of so many bytes of each value.
_VALUE_BYTES = 512
# Up to so many bytes of a query stay in registers, and up to so many leave enough for the longest step.
_HELD_BYTES, _SHORT_BYTES = 128, 256
# A shorter row of float32 would not cover the banks.
_LEAST_ELEMENTS = 32


@dataclass(frozen=True)
class Tile:
    """Each warp has 16 rows. A step takes `keys` keys of `depth` elements, and `columns` of their values."""

    dtype: DType
    warps: int
    keys: int
    depth: int
    columns: int

    @property
    def rows(self) -> int:
        return self.warps * MMA_ROWS

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def holds_queries(self) -> bool:
        return self.depth_bytes <= _HELD_BYTES

    @property
    def depth_bytes(self) -> int:
        return self.depth * self.dtype.itemsize

    @property
    def inputs(self) -> tuple[SharedTile, SharedTile, SharedTile]:
        """The queries, keys and values, which lie in this order."""
        depth, columns = (_padded(count) * self.dtype.itemsize for count in (self.depth, self.columns))
        return SharedTile(self.rows, depth), SharedTile(self.keys, depth), SharedTile(self.keys, columns)

    @property
    def starts(self) -> list[int]:
        """The first byte of each input, and the first after them."""
        return [0, *itertools.accumulate(each.rows * each.depth for each in self.inputs)]

    @property
    def result_stride(self) -> int:
        return _padded(self.columns)


def choose_tile(indices: AttentionIndices) -> Tile:
    """The largest for which there are enough registers and shared memory."""
    dtype, rows = indices.dtype, indices.row.extent
    depth = _multiple(sizes.example(indices.d.extent), MMA_DEPTH // dtype.itemsize)
    columns = min(_multiple(sizes.example(indices.e.extent), PAIR_COLUMNS), _VALUE_BYTES // dtype.itemsize)
    warps = (2,) if sizes.at_most(rows, 2 * MMA_ROWS) else (4, 2)
    is_demanding = dtype is DType.float32 and indices.masks
    is_short = max(depth, columns) * dtype.itemsize <= _SHORT_BYTES and not is_demanding
    steps = (64, 32, 16) if is_short else (32, 16)
    tiles = (Tile(dtype, *choice, depth, columns) for choice in itertools.product(warps, steps))
    # With a mask, each warp has a word to say whether it sees a key.
    return next(
        tile for tile in tiles if tile.starts[-1] + 4 * tile.warps * bool(indices.masks) <= MAX_SHARED_BYTES
    )


def _multiple(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _padded(count: int) -> int:
    return max(1 << (count - 1).bit_length(), _LEAST_ELEMENTS)
