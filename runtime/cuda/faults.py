"""Brings the faults of GPU kernels back to the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from devir.runtime.cuda.driver.interface import Direction
from devir.runtime.cuda.machines import Machine
from devir.runtime.cuda.streams import Queues
from devir.runtime.device import Device
from devir.runtime.errors import ExecutionError
from devir.runtime.execute import steps
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import CudaLaunch, Step, Stream


class Faults:
    """Each launch that can fail has a word of its own, since later ones run on and the first is reported."""

    def __init__(self, machine: Machine, plan_steps: Sequence[Step], queues: Queues) -> None:
        self._driver, self._queues = machine.driver, queues
        self._launches = [step for step in plan_steps if isinstance(step, CudaLaunch) and step.faults]
        self._positions = {id(launch): position for position, launch in enumerate(self._launches)}
        self._blank = np.zeros(len(self._launches) + 1, np.int64)  # The last word serves all other launches.
        self._words: dict[Device, Storage] = {}
        for device in dict.fromkeys(step.device for step in plan_steps if isinstance(step, CudaLaunch)):
            self._words[device] = Storage.allocate(self._blank.nbytes, device, machine.allocator(device))
        self._failing = list(dict.fromkeys(launch.device for launch in self._launches))
        self._reset()

    def __bool__(self) -> bool:
        return bool(self._launches)

    def address(self, launch: CudaLaunch) -> int:
        return self._words[launch.device].address + 8 * self._positions.get(id(launch), len(self._launches))

    def first(self) -> ExecutionError | None:
        """It waits for the kernels that can fail."""
        numbers, fetched = self._blank, np.empty_like(self._blank)
        for device in self._failing:
            queue, words = self._queues.of[Stream(device)], self._words[device]
            self._driver.select(queue.ordinal)
            self._driver.copy(
                fetched.ctypes.data, words.address, words.nbytes, Direction.DOWNLOAD, queue.handle
            )
            self._driver.finish_stream(queue.handle)
            numbers = numbers | fetched
        if not numbers.any():
            return None
        self._reset()
        position = int(numbers.nonzero()[0][0])
        return steps.fault(self._launches[position], int(numbers[position]))

    def _reset(self) -> None:
        for words in self._words.values():
            assert words.allocator is not None
            words.allocator.upload(words.address, self._blank.ctypes.data, words.nbytes)
