"""CUDA as a device type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.runtime.cuda import machines
from devir.runtime.cuda.libraries import gemm, matmul  # noqa: F401  A file names a routine by its tag.
from devir.runtime.device import Device
from devir.runtime.execute.backend import Backend, Session
from devir.runtime.memory.allocator import Allocator
from devir.runtime.plan import CudaCode, Executable, Launch


class CudaBackend(Backend):
    has_streams = True

    def allocator(self, device: Device) -> Allocator:
        return machines.machine(device).allocator(device)

    def host_allocator(self, device: Device) -> Allocator:
        return machines.machine(device).allocator(device, pinned=True)

    def load(self, code: CudaCode, launches: Sequence[Launch]) -> dict[Device, dict[str, Any]]:
        driver, kernels = machines.machine().driver, {}
        for device in dict.fromkeys(launch.device for launch in launches):
            with driver.on(device.index or 0):
                kernels[device] = driver.load(
                    code, sorted({each.kernel for each in launches if each.device == device})
                )
        return kernels

    def session(self, executable: Executable, kernels: Any, threads: int) -> Session:
        from devir.runtime.cuda.session import CudaSession  # A CPU program starts sooner without it.

        return CudaSession(machines.machine(), executable, kernels)
