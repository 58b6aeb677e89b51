"""The CPU's table of kernels, and its way to object code."""

from __future__ import annotations

import functools

from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm.kernel import GemmKernel
from devir.lowering.backends.cpu.gemm.winograd import WinogradKernel
from devir.lowering.backends.cpu.kernels.attention import AttentionKernel
from devir.lowering.backends.cpu.kernels.depthwise import DepthwiseKernel
from devir.lowering.backends.cpu.kernels.loop_nest import LoopNestKernel
from devir.lowering.backends.cpu.kernels.scan_sort_scatter import (
    HeapSortKernel,
    ScanKernel,
    ScatterKernel,
    SortingNetworkKernel,
)
from devir.lowering.backends.cpu.kernels.transpose import TransposeKernel
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.backends.cpu.thread_pool import define_pool
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.cache import cached
from devir.lowering.host.builder import find_kernels
from devir.runtime.plan import CpuCode

KERNELS = (
    AttentionKernel,
    DepthwiseKernel,
    WinogradKernel,
    GemmKernel,
    ScanKernel,
    ScatterKernel,
    SortingNetworkKernel,
    HeapSortKernel,
    TransposeKernel,
    LoopNestKernel,
)


def compile(module: Module) -> CpuCode:
    target, kernels = target_of(module.entries()[0]), find_kernels(module, "cpu")
    objects = () if kernels is None else (_kernels(kernels, target),)
    return CpuCode(objects, _pool(target), target.triple, target.features)


def _kernels(kernels: ir.Operation, target: Target) -> bytes:
    return cached(
        lambda: _object_code(kernels.clone(ip=False).operation, target), "cpu", target.name, kernels
    )


def _object_code(kernels: ir.Operation, target: Target) -> bytes:
    machine = llvm_ir.target_machine(target.triple, target.llvm_cpu)
    module = llvm_ir.translate(kernels)
    llvm_ir.optimize(module, machine, level=1)  # The next level takes twice as long, for no faster code.
    return machine.emit_object(module)


@functools.cache
def _pool(target: Target) -> bytes:
    return cached(lambda: _build_pool(target), "cpu pool", target.name)


def _build_pool(target: Target) -> bytes:
    module = ir.Module.create()
    define_pool(KernelModule(module.operation, target))
    return _object_code(module.operation, target)
