"""Puts a program's weights and kernels on the GPUs that are in use, and again if those change."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from devir.runtime.cuda import machines
from devir.runtime.device import CPU, Device
from devir.runtime.errors import Error, ExecutionError
from devir.runtime.execute.bindings import Bindings
from devir.runtime.execute.executor import devices
from devir.runtime.execute.state import States
from devir.runtime.execute.weights import Weights
from devir.runtime.memory.allocator import Allocator
from devir.runtime.memory.storage import Recycler
from devir.runtime.plan import (
    Allocate,
    Arena,
    Budget,
    Copy,
    CpuLaunch,
    CudaLaunch,
    Executable,
    Plan,
    Read,
    State,
    View,
    Weight,
)


@dataclass(frozen=True)
class Installation:
    """What the calls of one program share on one machine."""

    machine: machines.Machine
    bindings: Bindings
    kernels: dict[Device, dict[str, Any]]
    recycler: Recycler
    host_memory: Allocator | None  # for the CPU's arena: pinned, if GPUs copy to or from the host
    budgets: dict[Device, Budget]


class Installer:
    def __init__(self, executable: Executable, weights: Weights, states: States) -> None:
        self.states = states
        self.plan, self._code, self._weights = executable.plan, executable.cuda, weights
        self._budgets = executable.budgets
        self.gpus = [device for device in devices(self.plan) if not device.is_cpu]
        _check_host_buffers(self.plan)
        self._lock = threading.Lock()
        self._latest: Installation | None = None

    def current(self) -> Installation:
        machine = machines.machine(self.gpus[0])
        with self._lock:
            if self._latest is None or self._latest.machine is not machine:
                self._latest = self._install(machine)
            return self._latest

    def _install(self, machine: machines.Machine) -> Installation:
        for device in self.gpus:
            machine.allocator(device)  # It reports a missing device, before any other is started.
        kernels = {device: self._load(machine, device) for device in self.gpus}
        transfers = [
            step
            for step in self.plan.steps
            if isinstance(step, Copy) and step.source_device.is_cpu != step.target_device.is_cpu
        ]
        pinned = machine.allocator(self.gpus[0], pinned=True) if transfers else None
        if pinned is not None:
            sources = {copy.source for copy in transfers if copy.source_device.is_cpu}
            streamed = [
                each.name for each in self.plan.bindings if isinstance(each, Weight) and each.slot in sources
            ]
            self._weights.move(CPU, streamed, pinned)
        bindings = Bindings(self.plan, self._weights.upload() | self.states.place())
        # A budget has no room for spare results.
        is_tight = any(result.device in self._budgets for result in self.plan.results)
        recycler = Recycler(0 if is_tight else 2 * len(self.plan.results))
        return Installation(machine, bindings, kernels, recycler, pinned, self._budgets)

    def _load(self, machine: machines.Machine, device: Device) -> dict[str, Any]:
        names = {
            step.kernel for step in self.plan.steps if isinstance(step, CudaLaunch) and step.device == device
        }
        if not names:
            return {}
        if self._code is None:
            raise Error(f"the plan of '{self.plan.name}' is not valid: it has no code for its CUDA kernels")
        with machine.driver.on(device.index or 0):
            return machine.driver.load(self._code, sorted(names))


def _check_host_buffers(plan: Plan) -> None:
    """No driver sees what the host reads, and a GPU's address would crash it."""
    places: dict[int, Device | None] = {argument.slot: argument.device for argument in plan.arguments}
    for entry in (*plan.bindings, *plan.steps):
        if isinstance(entry, View):
            places[entry.slot] = places[entry.arena]
        elif isinstance(entry, Allocate | Arena | State | Weight):
            places[entry.slot] = entry.device
        elif isinstance(entry, CpuLaunch | Read):
            for slot in entry.arguments if isinstance(entry, CpuLaunch) else (entry.source,):
                if places.get(slot) not in (None, CPU):
                    raise ExecutionError(
                        f"'{plan.name}' gives the CPU a buffer on {places[slot]}; copy it to the CPU first"
                    )
