"""cuBLAS's strided-batched product, with its rules for arguments."""

from __future__ import annotations

import functools

import numpy as np

from devir.runtime.cuda.driver.cublas import DATA_TYPES, check_sizes
from devir.runtime.cuda.emulator.memory import Access, Memory, violation
from devir.runtime.cuda.emulator.streams import Task
from devir.runtime.memory.allocator import host_words
from devir.runtime.memory.layout import View
from devir.runtime.plan import Gemm, Matrices


def gemm(memory: Memory, ordinal: int, product: Gemm) -> Task:
    what = f"the cuBLAS product at {product.location}" if product.location else "a cuBLAS product"
    a, b, c, m, n, k = product.a, product.b, product.c, product.m, product.n, product.k
    check_sizes(product)
    if min(m, n, k, product.batch) < 1:
        raise violation(
            f"{what} has m, n, k and batch {m}, {n}, {k} and {product.batch}, which must be positive"
        )
    if a.dtype not in DATA_TYPES or b.dtype != a.dtype or c.dtype not in (a.dtype, a.dtype.compute):
        raise violation(f"{what} cannot multiply {a.dtype} by {b.dtype} into {c.dtype}")
    stored = {
        "a": (a, (k, m) if product.transpose_a else (m, k)),
        "b": (b, (n, k) if product.transpose_b else (k, n)),
        "c": (c, (m, n)),
    }
    views = {
        name: _view(f"{what}: {name}", each, product.batch, *shape) for name, (each, shape) in stored.items()
    }
    accesses: list[Access] = []
    for name, (matrices, _) in stored.items():
        address, view = views[name]
        memory.access(what, ordinal, matrices.buffer, matrices.extent)
        accesses += memory.access(what, ordinal, address, view.span()[1], writes=name == "c")
    *inputs, result = accesses
    if _overlaps_itself(views["c"][1]) or any(x.start < result.end and result.start < x.end for x in inputs):
        raise violation(f"{what} writes matrices that overlap each other or its inputs")
    return Task(what, accesses, functools.partial(_multiply, product, list(views.values())))


def _view(what: str, matrices: Matrices, batch: int, rows: int, columns: int) -> tuple[int, View]:
    itemsize = matrices.dtype.itemsize
    if matrices.leading < rows:
        raise violation(
            f"{what} has the leading dimension {matrices.leading}, but its columns have {rows} rows"
        )
    if matrices.buffer % itemsize:
        raise violation(f"{what} is not aligned to its {itemsize}-byte elements")
    view = View((batch, rows, columns), (matrices.stride, 1, matrices.leading), itemsize)
    start, nbytes = view.span()
    if min(start, matrices.offset) < 0 or matrices.offset * itemsize + nbytes > matrices.extent:
        raise violation(f"{what} is out of bounds in its buffer of {matrices.extent:,} bytes")
    return matrices.buffer + matrices.offset * itemsize, view


def _overlaps_itself(view: View) -> bool:
    (batch, rows, columns), (stride, _, leading) = view.shape, view.strides
    # Two matrices meet if the distance between them is some columns, give or take less than the rows.
    distances = np.arange(1, batch, dtype=np.int64) * stride
    nearest = (np.minimum(distances // leading + extra, columns - 1) * leading for extra in (0, 1))
    return any((abs(distances - each) < rows).any() for each in nearest)


def _multiply(product: Gemm, views: list[tuple[int, View]]) -> None:
    dtypes = product.a.dtype, product.b.dtype, product.c.dtype
    a, b, c = (host_words(*view).view(dtype.numpy) for view, dtype in zip(views, dtypes, strict=True))
    compute = product.a.dtype.compute.numpy
    with np.errstate(all="ignore"):
        a, b = a.astype(compute), b.astype(compute)
        total = (a.mT if product.transpose_a else a) @ (b.mT if product.transpose_b else b)
        c[...] = total + c.astype(compute) if product.accumulate else total
