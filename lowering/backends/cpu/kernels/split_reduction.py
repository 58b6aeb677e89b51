"""Cuts a reduction that has too few results to share between threads into two."""

from __future__ import annotations

from dataclasses import replace

from devir.dialect.builders.array import Array
from devir.dialect.definition.op import replaced
from devir.dialect.ops.reductions import Reduction
from devir.dialect.symbolic import sizes

# The number of parts is fixed, so that the result does not depend on the number of threads.
PARTS = 32
MIN_ELEMENTS = 1 << 18
# Neighbouring results share a vector, so it takes this many of them to make two work items.
VECTOR_SPAN = 64


def split_reduction(op: Reduction, x: Array) -> Array | None:
    dim = next((dim for dim in sorted(op.dims) if sizes.example(x.shape[dim]) >= 4 * PARTS), None)
    if dim is None or sizes.example(x.type.numel) < MIN_ELEMENTS:
        return None
    results = sizes.example(sizes.product(size for at, size in enumerate(x.shape) if at not in op.dims))
    if results > (1 if x.rank - 1 in op.dims else VECTOR_SPAN):
        return None
    wide, length = x.dtype.compute, sizes.ceildiv(x.shape[dim], PARTS)
    padded = x.cast(wide).pad(dim, 0, PARTS * length - x.shape[dim], op.identity(wide))
    parts = padded.reshape(replaced(x.shape, dim, PARTS, length))
    partial = x.builder.emit(replace(op, dims=tuple(at + (at >= dim) for at in op.dims), keepdim=True), parts)
    kept = [PARTS if at == dim else 1 if at in op.dims else size for at, size in enumerate(x.shape)]
    result = x.builder.emit(op, partial.reshape(kept))
    return result.cast(x.dtype) if x.dtype.is_float else result
