"""Gives each distinct fusion a CPU kernel, and launches it from the host function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from devir.dialect.definition.op import Op
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.ops.convolution import DepthwiseConvolution, WinogradConvolution
from devir.dialect.ops.linear import Attention, PackedMatmul
from devir.lowering.backends.cpu.emitter import CpuEmitter
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm.kernel import GemmKernel
from devir.lowering.backends.cpu.gemm.winograd import WinogradKernel
from devir.lowering.backends.cpu.kernels.attention import AttentionKernel
from devir.lowering.backends.cpu.kernels.depthwise import DepthwiseKernel
from devir.lowering.backends.cpu.kernels.loop_nest import LoopNestKernel
from devir.lowering.backends.cpu.kernels.scan_sort_scatter import FibersKernel
from devir.lowering.backends.cpu.kernels.transpose import TransposeKernel
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.cpu.work import Work
from devir.lowering.codegen.emitter import Emitter, parameters_of
from devir.lowering.codegen.function import Buffer
from devir.lowering.codegen.loop_nest import LoopNest
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.scan_sort_scatter import FIBERS
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.grouping import is_anchor
from devir.lowering.host.builder import HostBuilder, kernel_name
from devir.runtime.dtypes import DType
from devir.runtime.plan import FAULT_SLOT


class Kernel(Protocol):
    @property
    def work(self) -> Work: ...

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        """Write the code for the work items from `begin` up to `end`, of which there is at least one."""


_ANCHORED: dict[type[Op], Callable[[Fusion, Node, KernelModule], Kernel]] = {
    Attention: AttentionKernel,
    DepthwiseConvolution: DepthwiseKernel,
    PackedMatmul: GemmKernel,
    WinogradConvolution: WinogradKernel,
    **dict.fromkeys(FIBERS, FibersKernel),
}


@dataclass(frozen=True)
class _Defined:
    name: str
    work: Work
    faults: list[tuple[int, str]]


class CpuLauncher:
    def __init__(self, host: HostBuilder) -> None:
        self.host = host
        self.module = KernelModule(host.kernels("cpu"), target_of(host.graph.function))
        self.defined: dict[Hashable, _Defined] = {}

    def launch(self, fusion: Fusion, output: ir.Value) -> ir.Operation:
        key = fusion.key()
        if key not in self.defined:
            self.defined[key] = self._define(fusion)
        kernel = self.defined[key]
        geometry, writes = [kernel.work.items, kernel.work.grain], [(output, fusion.root.type.nbytes)]
        return self.host.launch(kernel.name, geometry, fusion, writes, kernel.faults)

    def _kernel(self, fusion: Fusion) -> Kernel:
        anchor = next(filter(is_anchor, fusion.nodes), None)
        if anchor is None:
            nest = LoopNest(fusion)
            return TransposeKernel.choose(nest, self.module) or LoopNestKernel(nest, self.module.target)
        if type(anchor.op) not in _ANCHORED:
            remedy = "run --decompose and --prepare-layouts before --fuse"
            raise CompileError.at(anchor.location, f"'{anchor.op.full_name}' op has no CPU kernel; {remedy}")
        return _ANCHORED[type(anchor.op)](fusion, anchor, self.module)

    def _define(self, fusion: Fusion) -> _Defined:
        kernel, parameters = self._kernel(fusion), parameters_of(fusion)
        name = kernel_name(fusion, self.module.operation)
        with fusion.root.location:
            with self.module.function(f"{name}_items", [DType.int64, DType.int64, *parameters]) as code:
                begin, end, *arguments = code.arguments
                emitter = CpuEmitter(fusion, code, arguments)
                kernel.emit(emitter, begin, end)
            words = Buffer(DType.int64, exclusive=False)
            with self.module.function(name, [words, words, DType.int64, DType.int64], exported=True) as code:
                frame, slots, begin, end = code.arguments
                arguments = [frame + FAULT_SLOT]
                for position, kind in enumerate(parameters[1:]):
                    word = frame + slots[position]
                    is_buffer = isinstance(kind, Buffer)
                    arguments.append(
                        Pointer.at(word.load(), DType.uint8) if is_buffer else word.to(kind).load()
                    )
                code.call(f"{name}_items", begin, end, *arguments)
        return _Defined(name, kernel.work, emitter.faults)
