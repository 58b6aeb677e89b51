"""Brings the faults of GPU kernels back to the host."""

from __future__ import annotations

from collections.abc import Sequence

from devir.runtime.cuda.machines import Machine
from devir.runtime.device import CPU, DeviceType
from devir.runtime.errors import ExecutionError
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import Launch, Plan


class Faults:
    """Each launch that can fail has a word of its own, since later ones run on and the first is reported.

    The words are in pinned host memory, which kernels can write to, so looking at them takes no copy.
    """

    def __init__(self, machine: Machine, plans: Sequence[Plan]) -> None:
        steps = (step for plan in plans for step in plan.flat_steps())
        launches = [
            step for step in steps if isinstance(step, Launch) and step.device.type is DeviceType.CUDA
        ]
        self._launches = [launch for launch in launches if launch.faults]
        self._positions = {id(launch): position for position, launch in enumerate(self._launches)}
        self._blank = bytes(8 * (len(self._launches) + 1))  # The last word serves all other launches.
        allocator = machine.allocator(launches[0].device, pinned=True) if launches else None
        self._storage = Storage.allocate(len(self._blank), CPU, allocator)
        self._bytes = self._storage.bytes().data
        self.reset()

    def address(self, launch: Launch) -> int:
        return self._storage.address + 8 * self._positions.get(id(launch), len(self._launches))

    def first(self) -> ExecutionError | None:
        """Of the launches that the host has waited for."""
        if self._bytes.tobytes() == self._blank:
            return None
        numbers = zip(self._launches, self._bytes.cast("q"), strict=False)
        return next((launch.error(number) for launch, number in numbers if number), None)

    def reset(self) -> None:
        """No launch may be under way."""
        self._bytes[:] = self._blank
