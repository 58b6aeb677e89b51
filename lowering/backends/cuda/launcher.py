"""Gives each distinct fusion its GPU kernels, and launches them from the host function."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS, kernel_function
from devir.lowering.backends.cuda.kernels import gemm, scan_sort_scatter
from devir.lowering.backends.cuda.kernels.pointwise import PointwiseKernel
from devir.lowering.backends.cuda.kernels.reduction import ReductionKernel
from devir.lowering.backends.cuda.stage import Scratch, Stage
from devir.lowering.codegen.emitter import parameters_of
from devir.lowering.codegen.function import Buffer
from devir.lowering.codegen.loop_nest import LoopNest
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.grouping import is_anchor
from devir.lowering.host.builder import HostBuilder, kernel_name

# CUDA's limit on the first dimension of a grid.
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class _Defined:
    name: str
    stage: Stage
    faults: list[tuple[int, str]]


class CudaLauncher:
    def __init__(self, host: HostBuilder) -> None:
        self.host = host
        self.module = host.kernels("cuda", "gpu.module")
        self.defined: dict[Hashable, list[_Defined]] = {}

    def launch(self, fusion: Fusion, output: ir.Value) -> ir.Operation:
        if (call := gemm.multiply(self.host, fusion, output)) is not None:
            return call
        key = fusion.key()
        if key not in self.defined:
            with fusion.root.location:
                self.defined[key] = [self._define(fusion, stage) for stage in _stages(fusion)]
        host, device = self.host, fusion.root.type.device
        assert device is not None
        written: dict[Scratch | None, tuple[ir.Value, Size]] = {None: (output, fusion.root.type.nbytes)}
        for kernel in self.defined[key]:
            target = kernel.stage.writes
            if target and target not in written:
                nbytes = target.count * target.dtype.itemsize
                written[target] = host.allocate(nbytes, device), nbytes
            geometry = sizes.minimum(kernel.stage.blocks, MAX_BLOCKS), THREADS
            scratch = [written[each] for each in kernel.stage.reads]
            launch = host.launch(kernel.name, geometry, fusion, [written[target]], kernel.faults, scratch)
        return launch

    def _define(self, fusion: Fusion, stage: Stage) -> _Defined:
        fault_word, _, *own = parameters_of(fusion)
        # LLVM would move accesses through an exclusive pointer across a barrier.
        output = Buffer((stage.writes or fusion.root.type).dtype, exclusive=False)
        passed = [Buffer(scratch.dtype) for scratch in stage.reads]
        name = kernel_name(fusion, self.module)
        with kernel_function(self.module, name, [fault_word, output, *passed, *own]) as code:
            end = 2 + len(passed)
            emitter = GpuEmitter(fusion, code, code.arguments[:2] + code.arguments[end:])
            stage.emit(emitter, code.arguments[2:end])
        return _Defined(name, stage, emitter.faults)


def _stages(fusion: Fusion) -> list[Stage]:
    anchor = next(filter(is_anchor, fusion.nodes), None)
    if anchor is None:
        nest = LoopNest(fusion)
        return (ReductionKernel if len(nest.sweeps) > 1 else PointwiseKernel)(nest).stages()
    if type(anchor.op) in scan_sort_scatter.STAGES:
        return scan_sort_scatter.STAGES[type(anchor.op)](fusion, anchor)
    remedy = "run --decompose and --prepare-layouts before --fuse"
    raise CompileError.at(anchor.location, f"'{anchor.op.full_name}' op has no CUDA kernel; {remedy}")
