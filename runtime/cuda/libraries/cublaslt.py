"""cuBLASLt through ctypes. The numbers are those of cublasLt.h."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from devir.runtime.cuda.driver.interface import Handle
from devir.runtime.cuda.libraries import cublas
from devir.runtime.errors import DeviceError

MATRIX_LAYOUT_BATCH_COUNT, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
MATMUL_DESC_TRANSA, MATMUL_DESC_TRANSB, MATMUL_DESC_EPILOGUE, MATMUL_DESC_BIAS_POINTER = 3, 4, 7, 8
MATMUL_PREF_MAX_WORKSPACE_BYTES, MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5  # Those of B, C and D follow.
EPILOGUE_BIAS, REDUCTION_SCHEME_COMPUTE_TYPE = 4, 2

_ATTRIBUTE = (c_void_p, c_int, c_void_p, c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (c_void_p,),
    "cublasLtDestroy": (c_void_p,),
    "cublasLtMatmulDescCreate": (c_void_p, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _ATTRIBUTE,
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceCreate": (c_void_p,),
    "cublasLtMatmulPreferenceSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}

# The arguments that create a descriptor, and its attributes.
Descriptor = tuple[Sequence[int], Mapping[int, Any]]


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def library() -> Any:
    return cublas.load("cublasLt", SIGNATURES)


class CublasLt:
    """A cuBLASLt handle and its workspace."""

    workspace_bytes = staticmethod(cublas.Cublas.workspace_bytes)

    def __init__(
        self, own: Callable[[int, Callable[[int], object]], Handle], workspace: Handle, nbytes: int
    ) -> None:
        self._library, self._workspace, self._nbytes = library(), workspace, nbytes
        created = c_void_p()
        self._call("Create", ctypes.byref(created))
        self._handle = own(created.value or 0, self._library.cublasLtDestroy)

    def matmul(
        self,
        operation: Descriptor,
        matrices: Sequence[tuple[int, int, Descriptor]],
        scales: tuple[Any, Any],
        stream: int,
    ) -> None:
        """`matrices` has the address, alignment and layout of A, B, C and D. `scales` are alpha and beta."""
        wishes = {
            MATMUL_PREF_MAX_WORKSPACE_BYTES: c_uint64(self._nbytes),
            # The other schemes round partial sums to the result's dtype.
            MATMUL_PREF_REDUCTION_SCHEME_MASK: c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE),
            **{at: c_uint32(each[1]) for at, each in enumerate(matrices, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES)},
        }
        with contextlib.ExitStack() as made:
            described, preference = (
                self._create(made, "MatmulDesc", operation),
                self._create(made, "MatmulPreference", ((), wishes)),
            )
            layouts = [self._create(made, "MatrixLayout", layout) for *_, layout in matrices]
            best, count, handle = HeuristicResult(), c_int(), self._handle.value
            self._call(
                "MatmulAlgoGetHeuristic",
                handle,
                described,
                *layouts,
                preference,
                1,
                ctypes.byref(best),
                ctypes.byref(count),
            )
            if not count.value:
                raise DeviceError(
                    'cuBLASLt has no algorithm for this product; write method = "cublas" in its schedule'
                )
            a, b, c, d = ((each[0], layout) for each, layout in zip(matrices, layouts, strict=True))
            rest = ctypes.byref(best.algo), self._workspace.value, self._nbytes, stream
            self._call("Matmul", handle, described, scales[0], *a, *b, scales[1], *c, *d, *rest)

    def _create(self, made: contextlib.ExitStack, kind: str, descriptor: Descriptor) -> c_void_p:
        created, (arguments, attributes) = c_void_p(), descriptor
        self._call(f"{kind}Create", ctypes.byref(created), *arguments)
        made.callback(self._call, f"{kind}Destroy", created)
        for attribute, value in attributes.items():
            self._call(f"{kind}SetAttribute", created, attribute, ctypes.byref(value), ctypes.sizeof(value))
        return created

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, f"cublasLt{function}")(*arguments)
        cublas.check("cuBLASLt", status, self._library.cublasLtGetStatusString)
