"""cuBLASLt's matmul."""

from __future__ import annotations

import math
from ctypes import c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from devir.runtime.cuda.driver.interface import Driver
from devir.runtime.cuda.libraries import cublaslt as lt
from devir.runtime.cuda.libraries.cublas import COMPUTE_TYPES, DATA_TYPES
from devir.runtime.cuda.libraries.gemm import Gemm, Matrices, checked_span
from devir.runtime.dtypes import DType
from devir.runtime.errors import DeviceError
from devir.runtime.memory.layout import StridedView
from devir.runtime.plan.records import record
from devir.runtime.plan.routine import Input

_COMPUTE_32F_FAST_TF32 = 77
# What every buffer has. A saved choice of algorithm must not count on more.
_ALIGNMENT = 16


@record("cublaslt_matmul")
class LtMatmul(Gemm):
    """A `Gemm` that adds `bias` to each column, and `residual`, which lies as `c` does. Either may be empty.

    They have the dtype of `c`. With `tf32`, float32 inputs may be rounded to TF32.
    """

    library = lt.CublasLt  # type: ignore[assignment]
    bias: Input
    residual: Input
    tf32: bool

    def _addends(self) -> dict[str, Matrices]:
        c = self.matrices()[2]
        repeated = StridedView(c.view.shape, (0, 1, 0), c.view.itemsize)
        both = {
            "bias": Matrices(self.bias, c.dtype, 0, repeated),
            "residual": c._replace(buffer=self.residual),
        }
        return {name: each for name, each in both.items() if each.buffer.nbytes}

    def clear_result(self, driver: Driver, stream: int) -> None:
        if self._addends():
            raise DeviceError(
                "cuBLASLt cannot add to a product whose inner size is 0; schedule another method"
            )
        super().clear_result(driver, stream)

    def call(self, opened: Any, stream: int) -> None:
        (a, b, d), addends = self.matrices(), self._addends()
        compute, zero, one = COMPUTE_TYPES[self.dtype.compute]
        compute = _COMPUTE_32F_FAST_TF32 if self.tf32 and self.dtype is DType.float32 else compute
        attributes: dict[int, Any] = {
            lt.MATMUL_DESC_TRANSA: c_int32(self.transpose_a),
            lt.MATMUL_DESC_TRANSB: c_int32(self.transpose_b),
        }
        if "bias" in addends:
            attributes[lt.MATMUL_DESC_EPILOGUE] = c_uint32(lt.EPILOGUE_BIAS)
            attributes[lt.MATMUL_DESC_BIAS_POINTER] = c_void_p(self.bias.address)
        opened.matmul(
            ((compute, DATA_TYPES[self.dtype.compute]), attributes),
            [_described(each) for each in (a, b, addends.get("residual", d), d)],
            (one, one if "residual" in addends else zero),
            stream,
        )

    def touched(self) -> list[tuple[int, int, bool]]:
        addends = self._addends()
        if "bias" in addends:
            addends["bias"] = addends["bias"]._replace(
                view=StridedView((1, self.m, 1), (0, 1, self.m), self.result_dtype.itemsize)
            )
        return [*((*checked_span(name, each), False) for name, each in addends.items()), *super().touched()]

    def sums(self) -> Any:
        return sum(
            (each.elements().astype(self.dtype.compute.numpy) for each in self._addends().values()),
            super().sums(),
        )


def _described(matrices: Matrices) -> tuple[int, int, lt.Descriptor]:
    (batch, rows, columns), (stride, _, leading) = matrices.view.shape, matrices.view.strides
    steps = leading, stride if batch > 1 else 0
    alignment = math.gcd(_ALIGNMENT, matrices.address, *(step * matrices.view.itemsize for step in steps))
    batched = {
        lt.MATRIX_LAYOUT_BATCH_COUNT: c_int32(batch),
        lt.MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int64(stride),
    }
    return (
        matrices.address,
        alignment,
        ((DATA_TYPES[matrices.dtype], rows, columns, leading), batched if batch > 1 else {}),
    )
