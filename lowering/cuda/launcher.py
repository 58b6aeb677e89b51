"""Gives each distinct region its GPU kernels, and launches them from the host function."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from devir.dialect import sizes
from devir.dialect.diagnostics import CompileError
from devir.dialect.encoding import integer_attribute
from devir.dialect.mlir import ir
from devir.dialect.sizes import Size
from devir.lowering.cuda import blas, lines
from devir.lowering.cuda.code import THREADS, kernel_function
from devir.lowering.cuda.kernel import Scratch, Stage
from devir.lowering.cuda.pointwise import PointwiseKernel
from devir.lowering.cuda.rows import RowKernel
from devir.lowering.cuda.scope import GpuScope
from devir.lowering.grouping import is_anchor
from devir.lowering.host import HostWriter, fault_messages, kernel_name
from devir.lowering.kernel.code import Buffer
from devir.lowering.kernel.nest import Nest
from devir.lowering.kernel.region import Region
from devir.lowering.kernel.scope import parameters_of

# CUDA's limit on the first dimension of a grid.
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class _Defined:
    name: str
    stage: Stage
    faults: list[tuple[int, str]]


class CudaLauncher:
    def __init__(self, host: HostWriter) -> None:
        self.host = host
        self.module = host.kernels("cuda", "gpu.module")
        self.defined: dict[Hashable, list[_Defined]] = {}

    def launch(self, region: Region, output: ir.Value) -> None:
        if blas.multiply(self.host, region, output):
            return
        key = region.key()
        if key not in self.defined:
            with region.root.location:
                self.defined[key] = [self._define(region, stage) for stage in _stages(region)]
        host, device = self.host, region.root.type.device
        assert device is not None
        inputs = [(host.buffers[value], region.graph.type_of(value).nbytes) for value in region.buffers]
        written: dict[Scratch | None, tuple[ir.Value, Size]] = {None: (output, region.root.type.nbytes)}
        for kernel in self.defined[key]:
            target = kernel.stage.writes
            if target and target not in written:
                nbytes = target.count * target.dtype.itemsize
                written[target] = host.allocate(nbytes, device), nbytes
            self._launch(
                region, kernel, [written[target], *map(written.__getitem__, kernel.stage.reads), *inputs]
            )

    def _define(self, region: Region, stage: Stage) -> _Defined:
        fault_word, _, *own = parameters_of(region)
        # LLVM would move accesses through an exclusive pointer across a barrier.
        output = Buffer((stage.writes or region.root.type).dtype, exclusive=False)
        passed = [Buffer(scratch.dtype) for scratch in stage.reads]
        name = kernel_name(region, self.module)
        with kernel_function(self.module, name, [fault_word, output, *passed, *own]) as code:
            end = 2 + len(passed)
            scope = GpuScope(region, code, code.arguments[:2] + code.arguments[end:])
            stage.emit(scope, code.arguments[2:end])
        return _Defined(name, stage, scope.faults)

    def _launch(self, region: Region, kernel: _Defined, buffers: list[tuple[ir.Value, Size]]) -> None:
        host = self.host
        blocks = host.index(sizes.minimum(kernel.stage.blocks, MAX_BLOCKS))
        extents = [host.index(nbytes) for _, nbytes in buffers]
        integers, floats = host.scalar_arguments(region)
        host.create(
            "devir_host.gpu_launch",
            [],
            [blocks, *(buffer for buffer, _ in buffers), *extents, *integers, *floats],
            kernel=ir.StringAttr.get(kernel.name),
            threads=integer_attribute(THREADS),
            faults=fault_messages(region, kernel.faults),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get(
                [1, len(buffers), len(extents) + len(integers), len(floats)]
            ),
        )


def _stages(region: Region) -> list[Stage]:
    anchor = next(filter(is_anchor, region.nodes), None)
    if anchor is None:
        nest = Nest(region)
        return (RowKernel if len(nest.sweeps) > 1 else PointwiseKernel)(nest).stages()
    if type(anchor.op) in lines.STAGES:
        return lines.STAGES[type(anchor.op)](region, anchor)
    remedy = "run --decompose and --prepare-layouts before --fuse"
    raise CompileError.at(anchor.location, f"'devir.{anchor.op.name}' op has no CUDA kernel; {remedy}")
