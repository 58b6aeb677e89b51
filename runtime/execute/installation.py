"""Puts a program's weights, state and kernels on the devices that are in use."""

from __future__ import annotations

from typing import Any

from devir.runtime.device import CPU, DeviceType
from devir.runtime.errors import Error
from devir.runtime.execute.bindings import Bindings
from devir.runtime.execute.state import States
from devir.runtime.execute.weights import Weights
from devir.runtime.memory.allocator import Allocator, allocator_for
from devir.runtime.memory.storage import Recycler, Storage
from devir.runtime.plan import HOST, Copy, Executable, Launch, State, Weight


class Installation:
    """What all calls of a program share, until the names of its devices stand for others."""

    def __init__(self, executable: Executable, weights: Weights, states: States) -> None:
        self.executable, plans = executable, executable.entries
        # This reports a missing device before any other is started.
        self.allocators = [allocator_for(device) for device in executable.devices() if not device.is_cpu]
        kinds = dict.fromkeys([DeviceType.CPU, *(device.type for device in executable.devices())])
        self.kernels = {kind: self._load(kind) for kind in kinds}
        self.host_allocator = self._pin(weights)
        weights.upload()
        states.place()

        def resident(binding: Weight | State) -> Storage:
            if isinstance(binding, State):
                return states.placed[binding.name]
            return weights.resident(binding.name, binding.device).storage

        self.bindings = {plan.name: Bindings(plan, resident) for plan in plans}
        # A loop that rebinds a name holds one call's results while it makes the next, hence two sets. A
        # budget has no room for them.
        results = [result for plan in plans for result in plan.results]
        self.recycler = Recycler(
            0 if any(each.device in executable.budgets for each in results) else 2 * len(results)
        )

    def is_current(self) -> bool:
        return all(allocator.is_current() for allocator in self.allocators)

    def _load(self, kind: DeviceType) -> Any:
        steps = (step for plan in self.executable.entries for step in plan.flat_steps())
        launches = [step for step in steps if isinstance(step, Launch) and step.device.type is kind]
        if launches and str(kind) not in self.executable.code:
            raise Error(f"this program has no code for its kernels on {kind}; compile it again")
        return kind.backend.load(self.executable.code[str(kind)], launches) if launches else None

    def _pin(self, weights: Weights) -> Allocator | None:
        """The memory for the CPU's arena, if it is copied in the background. Uploaded weights move there."""
        allocator, uploaded = None, []
        for plan in self.executable.entries:
            copies = [each for each in plan.flat_steps() if isinstance(each, Copy) and each.stream != HOST]
            for copy in copies:
                if copy.source_device.is_cpu or copy.target_device.is_cpu:
                    allocator = allocator or copy.stream.device.type.backend.host_allocator(
                        copy.stream.device
                    )
            sources = {copy.source for copy in copies if copy.source_device.is_cpu}
            uploaded += [
                each.name for each in plan.bindings if isinstance(each, Weight) and each.slot in sources
            ]
        if allocator is not None:
            weights.move(CPU, uploaded, allocator)
        return allocator
