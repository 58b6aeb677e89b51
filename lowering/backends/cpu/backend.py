"""The CPU's table of kernels, and its way to object code."""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import replace

from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.lowering.backends.cpu.amx.instructions import PRODUCTS
from devir.lowering.backends.cpu.amx.kernel import AmxGemmKernel
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm.dots import DOTS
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
from devir.lowering.backends.cpu.quantized.inputs import BlockedInputKernel
from devir.lowering.backends.cpu.quantized.kernel import QuantizedGemmKernel
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.backends.cpu.thread_pool import define_pool
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.cache import cached
from devir.lowering.host.builder import find_kernels
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import CpuCode

KERNELS = (
    AttentionKernel,
    DepthwiseKernel,
    WinogradKernel,
    AmxGemmKernel,
    GemmKernel,
    QuantizedGemmKernel,
    BlockedInputKernel,
    ScanKernel,
    ScatterKernel,
    SortingNetworkKernel,
    HeapSortKernel,
    TransposeKernel,
    LoopNestKernel,
)


def compile(module: Module) -> CpuCode:
    target, kernels = target_of(module.entries()[0]), find_kernels(module, "cpu")
    # The program needs only the extensions that its kernels use, so LLVM is told of no others.
    target = replace(
        target, extensions=_extensions_used(target, ir.SymbolTable(kernels) if kernels is not None else ())
    )
    objects = () if kernels is None else (_kernels(kernels, target),)
    pool = _pool(replace(target, extensions=()))
    return CpuCode(objects, pool, target.triple, target.features + target.extensions)


def _extensions_used(target: Target, functions: Container[str]) -> tuple[str, ...]:
    """What kernels that call these `functions` need beyond the target's level."""
    instructions = [*((dot.feature, dot.intrinsic) for dot in DOTS), *PRODUCTS.values()]
    needed = dict.fromkeys(feature for feature, intrinsic in instructions if intrinsic in functions)
    used = tuple(feature for feature in needed if feature not in target.features)
    if missing := [feature for feature in used if feature not in target.extensions]:
        raise ArgumentError(
            f"these kernels were generated with {', '.join(missing)}, which the target {target.name} lacks; "
            "compile the model, or its IR from before --prepare-layouts"
        )
    return used


def _kernels(kernels: ir.Operation, target: Target) -> bytes:
    return cached(
        lambda: _object_code(kernels.clone(ip=False).operation, target), "cpu", target.name, kernels
    )


def _object_code(kernels: ir.Operation, target: Target) -> bytes:
    machine = llvm_ir.target_machine(
        target.triple, target.llvm_cpu, ",".join(f"+{name}" for name in target.extensions)
    )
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
