from __future__ import annotations

from collections.abc import Hashable

from devir.dialect.graph import Graph
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.ops.structure import Fused
from devir.lowering.backends.interface import build_kernel
from devir.lowering.backends.kernel import Schedule
from devir.lowering.framework.passes import Pass
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.device import Device


class ScheduleKernels(Pass, name="schedule-kernels"):
    """Writes on each `devir.fused`, as `devir.schedule`, which kernel computes it and with which settings.

    Settings that are already there are checked and kept. `--lower-to-host` generates what is written.
    The GPUs in `streaming` get the kernels whose weights `--stream-weights` can cut into pieces.
    """

    streaming: tuple[Device, ...] = ()

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        graph, schedules = Graph(function), dict[Hashable, Schedule]()
        for operation in graph.block:
            fusion = Fusion(graph, operation.operation) if operation.operation.name == Fused.name else None
            if fusion is None or fusion.root.type.numel == 0:
                continue
            streams_weights = fusion.root.type.device in self.streaming
            if (key := (fusion.key(), streams_weights)) not in schedules:
                schedules[key] = Schedule(fusion.schedule, streams_weights)
                build_kernel(fusion, schedules[key])
            fusion.write_schedule(schedules[key].chosen)
