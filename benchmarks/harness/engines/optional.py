"""Engines that are timed only where they are installed."""

from __future__ import annotations

import functools
from pathlib import Path

from harness.engines.base import Call, Exporting
from harness.workloads import Arrays


class ExecuTorch(Exporting):
    title, packages, suffix = "ExecuTorch", ("executorch",), "pte"

    def export(self, path: Path) -> None:
        import torch
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        program = torch.export.export(self.model, self.workload.examples())
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(lowered.to_executorch().buffer)

    def bind(self, arrays: Arrays) -> Call:
        import torch
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        portable_lib._unsafe_reset_threadpool(self.threads)
        method = Runtime.get().load_program(self.file()).load_method("forward")
        return functools.partial(method.execute, list(map(torch.from_numpy, arrays)))


class Iree(Exporting):
    title, packages, suffix = "IREE", ("iree-base-runtime", "iree-base-compiler", "iree-turbine"), "vmfb"

    def export(self, path: Path) -> None:
        from iree.turbine import aot

        exported = aot.export(self.model, args=self.workload.examples())
        exported.session.set_flags("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3")
        exported.compile(save_to=path, target_backends=("llvm-cpu",))

    def bind(self, arrays: Arrays) -> Call:
        import iree.runtime

        iree.runtime.flags.parse_flags(f"--task_topology_group_count={self.threads}")
        main = iree.runtime.load_vm_flatbuffer_file(str(self.file()), driver="local-task").main
        return functools.partial(main, *arrays)
