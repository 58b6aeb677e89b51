"""Brings matmuls and convolutions into the one form that the GPU's kernels take.

The right input becomes `[..., n, k, 1]`. That is only a view, but folding then stores a weight with each
column in one piece, which is how tensor cores and matrix-vector kernels read it best.
"""

from __future__ import annotations

import itertools

from devir.dialect.builders.array import Array
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.ops.views import Stored
from devir.dialect.symbolic import sizes
from devir.lowering.backends.cuda.gemm import library
from devir.lowering.backends.cuda.gemm.operands import COPY_BYTES
from devir.lowering.simplify.experts import gathered_matrices
from devir.runtime.dtypes import DType

# A group with fewer outputs would leave most of a tile empty.
MIN_GROUP_OUTPUTS = 8
# An image with fewer channels is padded, so that its pixels can be copied whole.
FEW_CHANNELS = 8


def prepare_matmul(a: Array, b: Array, dtype: DType) -> Array:
    """`a @ b`, with a result of `dtype`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    rank = max(a.rank, b.rank)
    left, right = ((1,) * (rank - x.rank) + x.shape[:-2] for x in (a, b))
    batch = tuple(other if size == 1 else size for size, other in zip(left, right, strict=True))
    if k == 0:
        return a.builder.full((*batch, m, n), 0, dtype)
    is_too_large = any(sizes.at_most(library.LIMIT + 1, size) for size in (m, n, k, sizes.product(batch)))
    gathered = gathered_matrices(b)
    if not a.dtype.is_float or (a.dtype is DType.float64 and (is_too_large or gathered)):
        return _sum_of_products(a, b).cast(dtype)
    if gathered:
        table, chosen = gathered
        return a.builder.emit(PackedMatmul(n), a, _columns(table), chosen, dtype=dtype)
    # Dimensions along which `b` is repeated are better taken as further rows of `a`.
    kept = len(batch) - len(list(itertools.takewhile(lambda size: size == 1, reversed(right))))
    rows = sizes.product(batch[kept:]) * m
    if kept < len(batch) and not sizes.at_most(library.LIMIT + 1, rows):
        tall = a.reshape(*left[:kept], rows, k)
        if library.can_read(tall) or not all(library.can_read(_spread(x, batch)) for x in (a, b)):
            return prepare_matmul(tall, b.reshape(*right[:kept], k, n), dtype).reshape(*batch, m, n)
    if n == 1 and m != 1:
        return prepare_matmul(b.transpose(-1, -2), a.transpose(-1, -2), dtype).reshape(*batch, m, n)
    return a.builder.emit(
        PackedMatmul(n), _spread(a, batch), _spread(_columns(b), batch, rank=3), dtype=dtype
    )


def _columns(b: Array) -> Array:
    return b.transpose(-1, -2).unsqueeze(-1)


def _spread(x: Array, batch: tuple[sizes.Size, ...], rank: int = 2) -> Array:
    return x.broadcast(*batch, *x.shape[-rank:])


def _sum_of_products(a: Array, b: Array) -> Array:
    wide = a.dtype.compute
    return (a.cast(wide).unsqueeze(-1) * b.cast(wide).unsqueeze(-3)).sum(-2)


def prepare_convolution(op: Convolution, x: Array, weight: Array) -> Array:
    """A product that reads the windows where they lie, in an image with the channels last."""
    x, channels = x.permute(0, *range(2, x.rank), 1), weight.shape[1]
    if op.groups == 1 and x.dtype.is_float and isinstance(channels, int) and channels < FEW_CHANNELS:
        missing = -channels % (min(COPY_BYTES) // x.dtype.itemsize)
        x, weight = x.pad(-1, 0, missing), weight.pad(1, 0, missing)
    x = x.builder.emit(Stored(), x).permute(0, -1, *range(1, x.rank - 1))
    if op.groups > 1 and sizes.at_most(weight.shape[0], op.groups * (MIN_GROUP_OUTPUTS - 1)):
        return op.decompose(x, weight, _sum_of_products)
    return op.decompose(x, weight)
