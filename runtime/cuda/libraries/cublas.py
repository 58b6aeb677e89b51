"""cuBLAS through ctypes, since CuPy's wrappers refuse to run while a graph is being captured."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from devir.runtime.cuda.driver.interface import Handle
from devir.runtime.dtypes import DType
from devir.runtime.errors import DeviceError, install_hint

DATA_TYPES = {DType.float32: 0, DType.float64: 1, DType.float16: 2, DType.bfloat16: 14}  # cudaDataType
# cublasComputeType_t, and 0 and 1 in that type. CUBLAS_COMPUTE_32F does not use TF32.
COMPUTE_TYPES = {
    DType.float32: (68, ctypes.byref(ctypes.c_float(0)), ctypes.byref(ctypes.c_float(1))),
    DType.float64: (70, ctypes.byref(ctypes.c_double(0)), ctypes.byref(ctypes.c_double(1))),
}
_ALLOC_FAILED = 3
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_MATRICES = (c_void_p, c_int, c_int, c_longlong)  # address, type, leading dimension, stride
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (c_void_p,),
    "cublasDestroy_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),
        *(c_void_p, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES),
        *(c_int, c_int, c_int),
    ),
}


@functools.cache
def library() -> Any:
    return load("cublas", SIGNATURES)


def load(name: str, signatures: Mapping[str, tuple[Any, ...]]) -> Any:
    """The copy that CuPy or PyTorch has loaded, or else would load."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # It comes with CuPy.

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise DeviceError(
            f"matrix products need cuBLAS, which was not found ({reason}); {install_hint('cuda')}"
        ) from None
    for function, parameters in signatures.items():
        getattr(loaded, function).argtypes = parameters
    getattr(loaded, f"{name}GetStatusString").restype = ctypes.c_char_p
    return loaded


def check(name: str, status: int, describe: Callable[[int], bytes]) -> None:
    if status:
        remedy = (
            "free some of the GPU's memory"
            if status == _ALLOC_FAILED
            else "run the program under devir.emulate_cuda() to look for a cause"
        )
        raise DeviceError(f"{name} failed: {describe(status).decode()}; {remedy}")


class Cublas:
    """A cuBLAS handle. With a workspace of its own it allocates nothing, which suits a graph."""

    def __init__(
        self, own: Callable[[int, Callable[[int], object]], Handle], workspace: Handle, nbytes: int
    ) -> None:
        self._library, self._workspace, self._nbytes = library(), workspace, nbytes
        created = c_void_p()
        self._check(self._library.cublasCreate_v2(ctypes.byref(created)))
        self._handle = own(created.value or 0, self._library.cublasDestroy_v2)
        self._check(self._library.cublasSetMathMode(created, _DISALLOW_REDUCED_PRECISION_REDUCTION))
        self._stream: int | None = None

    @staticmethod
    def workspace_bytes(major_capability: int) -> int:
        """What cuBLAS's manual recommends."""
        return (32 if major_capability >= 9 else 4) << 20

    def call(self, function: str, stream: int, *arguments: Any) -> None:
        """`arguments` follow the handle."""
        handle = self._handle.value
        if stream != self._stream:
            self._check(self._library.cublasSetStream_v2(handle, stream))
            # Setting the stream resets the workspace.
            self._check(self._library.cublasSetWorkspace_v2(handle, self._workspace.value, self._nbytes))
            self._stream = stream
        self._check(getattr(self._library, function)(handle, *arguments))

    def _check(self, status: int) -> None:
        check("cuBLAS", status, self._library.cublasGetStatusString)
