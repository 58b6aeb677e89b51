"""CUDA's table of kernels."""

from __future__ import annotations

from devir.dialect.module import Module
from devir.lowering.backends.cuda.attention.kernel import AttentionKernel
from devir.lowering.backends.cuda.gemm.kernel import GemmKernel
from devir.lowering.backends.cuda.kernels.pointwise import PointwiseKernel
from devir.lowering.backends.cuda.kernels.reduction import ReductionKernel
from devir.lowering.backends.cuda.kernels.scan_sort_scatter import (
    BitonicSortKernel,
    ScanKernel,
    ScatterKernel,
)
from devir.lowering.backends.cuda.ptx import compile_kernels
from devir.lowering.backends.cuda.target import architectures_of
from devir.lowering.host.builder import find_kernels
from devir.runtime.plan import CudaCode

KERNELS = (
    GemmKernel,
    AttentionKernel,
    ScanKernel,
    ScatterKernel,
    BitonicSortKernel,
    ReductionKernel,
    PointwiseKernel,
)


def compile(module: Module) -> CudaCode | None:
    kernels = find_kernels(module, "cuda")
    return None if kernels is None else compile_kernels(kernels, architectures_of(module.entries()[0]))
