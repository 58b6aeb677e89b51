"""A GPU's launches, library calls and copies, each made ready once for all the frames of a context."""

from __future__ import annotations

import abc
import operator
import struct
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from devir.runtime.cuda.driver.interface import Direction, Driver, Extents, Geometry
from devir.runtime.errors import Error
from devir.runtime.plan import Copy, Launch, LibraryCall, Slot


def reader(slots: Iterable[Slot]) -> Callable[[array[int]], tuple[int, ...]]:
    """Gives the words of these slots in a frame."""
    match tuple(slots):
        case ():
            return lambda words: ()
        case (only,):
            return lambda words: (words[only],)
        case several:
            return operator.itemgetter(*several)


class GpuWork(abc.ABC):
    """`varying` are those of its slots that may change between two calls on one frame."""

    def __init__(self, driver: Driver, varying: set[Slot]) -> None:
        self._driver, self.varying, self.read_varying = driver, varying, reader(varying)

    @abc.abstractmethod
    def enqueue(self, words: array[int], stream: int) -> None: ...


class KernelWork(GpuWork):
    def __init__(
        self, driver: Driver, varying: set[Slot], step: Launch, kernel: Any, fault_word: int
    ) -> None:
        if len(step.geometry) not in (2, 3):
            raise Error(
                f"the launch of {step.kernel} needs blocks, threads and any shared bytes as its geometry"
            )
        super().__init__(driver, varying.intersection(step.arguments))
        self._kernel, self._blocks = kernel, step.geometry[0]
        self._geometry, self._arguments = reader(step.geometry), reader(step.arguments)
        self._written = reader(step.extents[: len(step.writes)])
        self._read = reader(step.extents[len(step.writes) :])
        self._parameters = array("q", [fault_word, *step.arguments])
        self._pack = struct.Struct(f"{len(step.arguments)}q").pack_into
        first, count = self._parameters.buffer_info()
        self._pointers = array("q", range(first, first + 8 * count, 8))

    def set_parameters(self, words: array[int]) -> None:
        """Those that the driver reads next, for a launch or for any of this step's nodes."""
        self._pack(self._parameters, 8, *self._arguments(words))

    def enqueue(self, words: array[int], stream: int) -> None:
        if words[self._blocks]:
            self._driver.launch(*self._launch(words), stream)

    def node(self, words: array[int]) -> Any:
        """None if it has no blocks."""
        return self._driver.kernel_node(*self._launch(words)) if words[self._blocks] else None

    def _launch(self, words: array[int]) -> tuple[Any, Geometry, array[int], Extents]:
        self.set_parameters(words)
        extents = Extents(self._written(words), self._read(words))
        return self._kernel, Geometry(*self._geometry(words)), self._pointers, extents


class LibraryWork(GpuWork):
    def __init__(self, driver: Driver, varying: set[Slot], step: LibraryCall, opened: Any) -> None:
        super().__init__(driver, varying.intersection(step.writes + step.reads))
        self._routine: Any = step.routine
        self._opened = opened

    def enqueue(self, words: array[int], stream: int) -> None:
        self._routine.mapped(words.__getitem__).enqueue(self._driver, self._opened, stream)


class CopyWork(GpuWork):
    def __init__(self, driver: Driver, varying: set[Slot], step: Copy) -> None:
        super().__init__(driver, varying & {step.source, step.target})
        self._step = step

    def enqueue(self, words: array[int], stream: int) -> None:
        driver, step = self._driver, self._step
        target, source, nbytes = words[step.target], words[step.source], words[step.nbytes]
        if nbytes == 0:
            return
        if step.source_device.is_cpu or step.target_device.is_cpu:
            direction = Direction.UPLOAD if step.source_device.is_cpu else Direction.DOWNLOAD
            driver.copy(target, source, nbytes, direction, stream)
        elif step.source_device == step.target_device:
            driver.copy(target, source, nbytes, Direction.WITHIN, stream)
        else:
            driver.copy_from_peer(target, source, step.source_device.index or 0, nbytes, stream)
