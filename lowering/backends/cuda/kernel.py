"""What all generated GPU kernels share: the stages that they consist of, and their launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS, kernel_function
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.codegen.emitter import parameters_of
from devir.lowering.codegen.function import Buffer
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder, SizedBuffer, kernel_name
from devir.runtime.dtypes import DType

# CUDA's limit on the first dimension of a grid.
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Scratch:
    """A buffer that passes from one stage to later ones."""

    dtype: DType
    count: Size


@dataclass(frozen=True)
class Stage:
    """One launch. Its code must cover all its work with any number of blocks, of which `blocks` is best.

    It writes the fusion's results or, if there is one, `writes`, which is then its emitter's `output`.
    `emit` is also given the buffers `reads`.
    """

    blocks: Size
    emit: Callable[[GpuEmitter, list[Pointer]], None]
    writes: Scratch | None = None
    reads: Sequence[Scratch] = ()
    threads: int = THREADS  # in each block: whole warps


def blocks_for(threads: Size) -> Size:
    return sizes.ceildiv(threads, THREADS)


class GpuKernel(Kernel):
    def stages(self) -> list[Stage]:
        raise NotImplementedError

    @staticmethod
    def sharing_launch(union: Fusion, kernels: Sequence[Kernel]) -> Kernel:
        return SideBySide(union, kernels)

    def define(self, host: HostBuilder) -> None:
        module = host.kernels("cuda", "gpu.module")
        with self.fusion.root.location:
            self.defined = [(stage, *self._define(module, stage)) for stage in self.stages()]

    def _define(self, module: ir.Operation, stage: Stage) -> tuple[str, list[tuple[int, str]], int]:
        """The function's name, its faults, and the bytes of its shared memory."""
        fusion, count = self.fusion, len(self.fusion.results)
        fault_word, *own = parameters_of(fusion)
        written = [stage.writes.dtype] if stage.writes else [node.type.dtype for node in fusion.results]
        # LLVM would move accesses through an exclusive pointer across a barrier.
        outputs = [Buffer(dtype, exclusive=False) for dtype in written]
        passed = [Buffer(scratch.dtype) for scratch in stage.reads]
        name = kernel_name(fusion, module)
        with kernel_function(
            module, name, [fault_word, *outputs, *passed, *own[count:]], stage.threads
        ) as code:
            start, end = 1 + len(outputs), 1 + len(outputs) + len(passed)
            pointers = code.arguments[1:start] * (count if stage.writes else 1)
            emitter = GpuEmitter(fusion, code, [code.arguments[0], *pointers, *code.arguments[end:]])
            stage.emit(emitter, code.arguments[start:end])
        return name, emitter.faults, code.shared_bytes

    def launch(
        self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer], when: Size = 1
    ) -> ir.Operation:
        """It does nothing at the sizes for which `when` is 0."""
        device, scratch = fusion.root.type.device, dict[Scratch, SizedBuffer]()
        assert device is not None
        for stage, name, faults, shared_bytes in self.defined:
            if stage.writes and stage.writes not in scratch:
                nbytes = stage.writes.count * stage.writes.dtype.itemsize * when
                scratch[stage.writes] = host.allocate(nbytes, device), nbytes
            geometry = sizes.minimum(stage.blocks, MAX_BLOCKS) * when, stage.threads, shared_bytes
            writes = [scratch[stage.writes]] if stage.writes else outputs
            launch = host.launch(
                name, geometry, fusion, writes, faults, [scratch[each] for each in stage.reads]
            )
        return launch


class SideBySide(GpuKernel):
    """Kernels of one stage each, which take their own blocks of one grid."""

    def __init__(self, union: Fusion, kernels: Sequence[Any]) -> None:
        super().__init__(union, Schedule({}))
        self.parts = [(kernel.fusion, stage) for kernel in kernels for stage in kernel.stages()]
        self.blocks = [sizes.minimum(stage.blocks, MAX_BLOCKS // len(kernels)) for _, stage in self.parts]

    def stages(self) -> list[Stage]:
        return [Stage(sizes.total(self.blocks), self._emit)]

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code = emitter.code
        number = code.block_number()
        for (fusion, stage), count in zip(self.parts, map(emitter.integer, self.blocks), strict=True):
            with code.when((number >= 0) & (number < count)), code.as_block(number, count):
                stage.emit(emitter.of_part(fusion), [])
            number -= count
