"""Gives each distinct region a CPU kernel, and launches it from the host function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Node
from devir.dialect.mlir import ir
from devir.dialect.op import Op
from devir.dialect.ops.convolution import DepthwiseConvolution, WinogradConvolution
from devir.dialect.ops.linear import Attention, PackedMatmul
from devir.lowering.cpu.attention import AttentionKernel
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.depthwise import DepthwiseKernel
from devir.lowering.cpu.lines import LinesKernel
from devir.lowering.cpu.loops import LoopKernel
from devir.lowering.cpu.matmul import MatmulKernel
from devir.lowering.cpu.scope import CpuScope
from devir.lowering.cpu.target import target_of
from devir.lowering.cpu.transposing import TransposingKernel
from devir.lowering.cpu.winograd import WinogradKernel
from devir.lowering.cpu.work import Work
from devir.lowering.grouping import is_anchor
from devir.lowering.host import HostWriter, kernel_name
from devir.lowering.kernel.code import Buffer
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.lines import LINES
from devir.lowering.kernel.nest import Nest
from devir.lowering.kernel.pointers import Pointer
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import Scope, parameters_of
from devir.runtime.dtypes import DType
from devir.runtime.plan import FAULT_SLOT


class Kernel(Protocol):
    @property
    def work(self) -> Work: ...

    def emit(self, scope: Scope, begin: Lanes, end: Lanes) -> None:
        """Write the code for the work items from `begin` up to `end`, of which there is at least one."""


_ANCHORED: dict[type[Op], Callable[[Region, Node, KernelModule], Kernel]] = {
    Attention: AttentionKernel,
    DepthwiseConvolution: DepthwiseKernel,
    PackedMatmul: MatmulKernel,
    WinogradConvolution: WinogradKernel,
    **dict.fromkeys(LINES, LinesKernel),
}


@dataclass(frozen=True)
class _Defined:
    name: str
    work: Work
    faults: list[tuple[int, str]]


class CpuLauncher:
    def __init__(self, host: HostWriter) -> None:
        self.host = host
        self.module = KernelModule(host.kernels("cpu"), target_of(host.graph.function))
        self.defined: dict[Hashable, _Defined] = {}

    def launch(self, region: Region, output: ir.Value) -> None:
        key = region.key()
        if key not in self.defined:
            self.defined[key] = self._define(region)
        kernel = self.defined[key]
        counts = [kernel.work.items, kernel.work.grain]
        self.host.launch("devir_host.launch", kernel.name, counts, region, output, kernel.faults)

    def _kernel(self, region: Region) -> Kernel:
        anchor = next(filter(is_anchor, region.nodes), None)
        if anchor is None:
            nest = Nest(region)
            return TransposingKernel.choose(nest, self.module) or LoopKernel(nest, self.module.target)
        if type(anchor.op) not in _ANCHORED:
            remedy = "run --decompose and --prepare-layouts before --fuse"
            raise CompileError.at(anchor.location, f"'devir.{anchor.op.name}' op has no CPU kernel; {remedy}")
        return _ANCHORED[type(anchor.op)](region, anchor, self.module)

    def _define(self, region: Region) -> _Defined:
        kernel, parameters = self._kernel(region), parameters_of(region)
        name = kernel_name(region, self.module.operation)
        with region.root.location:
            with self.module.function(f"{name}_items", [DType.int64, DType.int64, *parameters]) as code:
                begin, end, *arguments = code.arguments
                scope = CpuScope(region, code, arguments)
                kernel.emit(scope, begin, end)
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
        return _Defined(name, kernel.work, scope.faults)
