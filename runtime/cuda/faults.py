"""Brings the faults of GPU kernels back to the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from devir.runtime.cuda.driver.interface import Direction
from devir.runtime.cuda.machines import Machine
from devir.runtime.cuda.streams import Streams
from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import ExecutionError
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import Launch, Plan, Stream


class Faults:
    """Each launch that can fail has a word of its own, since later ones run on and the first is reported."""

    def __init__(self, machine: Machine, plans: Sequence[Plan], streams: Streams) -> None:
        steps = (step for plan in plans for step in plan.flat_steps())
        launches = [
            step for step in steps if isinstance(step, Launch) and step.device.type is DeviceType.CUDA
        ]
        self._driver, self._streams = machine.driver, streams
        self._launches = [launch for launch in launches if launch.faults]
        self._positions = {id(launch): position for position, launch in enumerate(self._launches)}
        self._blank = np.zeros(len(self._launches) + 1, np.int64)  # The last word serves all other launches.
        self._words: dict[Device, Storage] = {}
        for device in dict.fromkeys(launch.device for launch in launches):
            self._words[device] = Storage.allocate(self._blank.nbytes, device, machine.allocator(device))
        self._failing = list(dict.fromkeys(launch.device for launch in self._launches))
        self._reset()

    def address(self, launch: Launch) -> int:
        return self._words[launch.device].address + 8 * self._positions.get(id(launch), len(self._launches))

    def first(self) -> ExecutionError | None:
        """It waits for the kernels that can fail."""
        numbers, fetched = self._blank, np.empty_like(self._blank)
        for device in self._failing:
            stream, words = self._streams[Stream(device)], self._words[device]
            self._driver.select(stream.ordinal)
            self._driver.copy(
                fetched.ctypes.data, words.address, words.nbytes, Direction.DOWNLOAD, stream.handle
            )
            self._driver.finish_stream(stream.handle)
            numbers = numbers | fetched
        if not numbers.any():
            return None
        self._reset()
        position = int(numbers.nonzero()[0][0])
        return self._launches[position].error(int(numbers[position]))

    def _reset(self) -> None:
        for words in self._words.values():
            assert words.allocator is not None
            words.allocator.upload(words.address, self._blank.ctypes.data, words.nbytes)
