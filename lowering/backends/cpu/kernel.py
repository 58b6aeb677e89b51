"""What all CPU kernels share: the function that the thread pool calls, and its launch."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.mlir import ir
from devir.lowering.backends.cpu.emitter import CpuEmitter
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.target import target_of
from devir.lowering.backends.cpu.work import WorkItems
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.codegen.emitter import Emitter, parameters_of
from devir.lowering.codegen.function import Buffer
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder, SizedBuffer, kernel_name
from devir.runtime.dtypes import DType
from devir.runtime.plan import FAULT_SLOT


class CpuKernel(Kernel):
    reads_padding = True

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        super().__init__(fusion, schedule)
        self.target = target_of(fusion.graph.function)

    @property
    def work(self) -> WorkItems:
        raise NotImplementedError

    def emit(self, emitter: Emitter, begin: Value, end: Value) -> None:
        """Write the code for the work items from `begin` up to `end`, of which there is at least one."""
        raise NotImplementedError

    def launch(self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer]) -> ir.Operation:
        return host.launch(self.symbol, self.geometry, fusion, outputs, self.faults)

    def define(self, host: HostBuilder) -> None:
        fusion, parameters, work = self.fusion, parameters_of(self.fusion), self.work
        self.module = KernelModule(host.kernels("cpu"), self.target)
        self.symbol = name = kernel_name(fusion, self.module.operation)
        self.geometry = work.count, work.grain
        with fusion.root.location:
            with self.module.function(f"{name}_items", [DType.int64, DType.int64, *parameters]) as code:
                begin, end, *arguments = code.arguments
                emitter = CpuEmitter(fusion, code, arguments)
                self.emit(emitter, begin, end)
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
        self.faults = emitter.faults
