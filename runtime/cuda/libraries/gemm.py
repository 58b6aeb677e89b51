"""cuBLAS's strided-batched GEMM."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from devir.runtime.cuda.driver.interface import Driver
from devir.runtime.cuda.libraries.cublas import COMPUTE_TYPES, DATA_TYPES, Cublas
from devir.runtime.cuda.libraries.routine import CudaRoutine
from devir.runtime.dtypes import DType
from devir.runtime.errors import DeviceError
from devir.runtime.memory.allocator import host_words
from devir.runtime.memory.layout import StridedView
from devir.runtime.plan.records import record
from devir.runtime.plan.routine import Input, Integer, Output, Span

_DEFAULT_ALGORITHM = -1


class Matrices(NamedTuple):
    buffer: Span
    dtype: DType
    offset: int
    view: StridedView  # of the batch, the rows and the columns

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset * self.dtype.itemsize

    def elements(self) -> Any:
        """Of an emulated GPU, in place."""
        return host_words(self.address, self.view).view(self.dtype.numpy)

    def described(self) -> tuple[int, int, int, int]:
        stride, _, leading = self.view.strides
        return self.address, DATA_TYPES[self.dtype], leading, stride


@record("cublas_gemm")
class Gemm(CudaRoutine):
    """`c = op(a) op(b)` on column-major matrices, where op(a) is m x k and op(b) k x n.

    Row i, column j of matrix t of `a` is its element `offset_a + t * stride_a + j * lda + i`. `a` and `b`
    have `dtype`, and `c` has the same or its compute type, which is that of the sums.
    """

    library = Cublas
    c: Output
    a: Input
    b: Input
    m: Integer
    n: Integer
    k: Integer
    batch: Integer
    offset_a: Integer
    lda: Integer
    stride_a: Integer
    offset_b: Integer
    ldb: Integer
    stride_b: Integer
    offset_c: Integer
    ldc: Integer
    stride_c: Integer
    dtype: DType
    result_dtype: DType
    transpose_a: bool
    transpose_b: bool

    def __post_init__(self) -> None:
        if self.dtype not in DATA_TYPES or self.result_dtype not in (self.dtype, self.dtype.compute):
            raise ValueError(
                f"cannot multiply {self.dtype} into {self.result_dtype}; it needs a floating-point dtype"
            )

    def matrices(self) -> tuple[Matrices, Matrices, Matrices]:
        def of(
            buffer: Span, dtype: DType, shape: tuple[int, int], offset: int, leading: int, stride: int
        ) -> Matrices:
            return Matrices(
                buffer, dtype, offset, StridedView((self.batch, *shape), (stride, 1, leading), dtype.itemsize)
            )

        m, n, k = self.m, self.n, self.k
        return (
            of(
                self.a,
                self.dtype,
                (k, m) if self.transpose_a else (m, k),
                self.offset_a,
                self.lda,
                self.stride_a,
            ),
            of(
                self.b,
                self.dtype,
                (n, k) if self.transpose_b else (k, n),
                self.offset_b,
                self.ldb,
                self.stride_b,
            ),
            of(self.c, self.result_dtype, (m, n), self.offset_c, self.ldc, self.stride_c),
        )

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.batch)

    def enqueue(self, driver: Driver, opened: Any, stream: int) -> None:
        if self.is_empty:
            return
        if (largest := max(self.m, self.n, self.k, self.batch, self.lda, self.ldb, self.ldc)) >= 2**31:
            raise DeviceError(
                f"cuBLAS cannot take the size {largest:,}, which is 2^31 or more; split the product"
            )
        if self.k == 0:
            self.clear_result(driver, stream)
        elif 0 in (self.lda, self.ldb, self.ldc):
            driver.call(
                replace(self, lda=self.lda or 1, ldb=self.ldb or 1, ldc=self.ldc or 1), opened, stream
            )
        else:
            driver.call(self, opened, stream)

    def clear_result(self, driver: Driver, stream: int) -> None:
        """cuBLAS may return at once from an empty sum, and leave `c` as it was."""
        m, n, batch, itemsize = self.m, self.n, self.batch, self.result_dtype.itemsize
        if self.ldc == m or n == 1:
            m, n = m * n, 1
        if n == 1 and self.stride_c == m:
            m, batch = m * batch, 1
        for matrix, column in itertools.product(range(batch), range(n)):
            first = self.offset_c + matrix * self.stride_c + column * self.ldc
            driver.clear(self.c.address + first * itemsize, m * itemsize, stream)

    def call(self, opened: Cublas, stream: int) -> None:
        a, b, c = self.matrices()
        compute, zero, one = COMPUTE_TYPES[self.dtype.compute]
        opened.call(
            "cublasGemmStridedBatchedEx",
            stream,
            *(self.transpose_a, self.transpose_b, self.m, self.n, self.k),
            *(one, *a.described(), *b.described(), zero, *c.described()),
            *(self.batch, compute, _DEFAULT_ALGORITHM),
        )

    def touched(self) -> list[tuple[int, int, bool]]:
        if min(self.m, self.n, self.k, self.batch) < 1:
            raise ValueError(
                f"has m, n, k and batch {self.m, self.n, self.k, self.batch}, which must be positive"
            )
        a, b, c = self.matrices()
        *inputs, (start, nbytes) = map(checked_span, "abc", (a, b, c))
        if _overlaps_itself(c.view) or any(at < start + nbytes and start < at + size for at, size in inputs):
            raise ValueError("writes matrices that overlap each other or its inputs")
        return [*((at, size, False) for at, size in inputs), (start, nbytes, True)]

    def emulate(self) -> None:
        with np.errstate(all="ignore"):
            self.matrices()[2].elements()[...] = self.sums()

    def sums(self) -> Any:
        a, b = (each.elements().astype(self.dtype.compute.numpy) for each in self.matrices()[:2])
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)


def checked_span(name: str, matrices: Matrices) -> tuple[int, int]:
    view, buffer = matrices.view, matrices.buffer
    (_, rows, _), (_, _, leading), (start, nbytes) = view.shape, view.strides, view.span()
    if leading < rows:
        raise ValueError(f"gives {name} the leading dimension {leading}, but its columns have {rows} rows")
    if buffer.address % view.itemsize:
        raise ValueError(
            f"is given {name} at an address that is not aligned to its {view.itemsize}-byte elements"
        )
    if min(start, matrices.offset) < 0 or matrices.offset * view.itemsize + nbytes > buffer.nbytes:
        raise ValueError(f"reads or writes {name} out of bounds in its buffer of {buffer.nbytes:,} bytes")
    return matrices.address, nbytes


def _overlaps_itself(view: StridedView) -> bool:
    (batch, rows, columns), (stride, _, leading) = view.shape, view.strides
    # Two matrices meet if the distance between them is some columns, give or take less than the rows.
    distances = np.arange(1, batch, dtype=np.int64) * stride
    nearest = (np.minimum(distances // leading + extra, columns - 1) * leading for extra in (0, 1))
    return any((abs(distances - each) < rows).any() for each in nearest)
