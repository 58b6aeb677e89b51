"""The allocators of a GPU's memory and of pinned host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from devir.runtime.cuda.driver.interface import DEFAULT_STREAM, Direction, Driver, Handle
from devir.runtime.memory.allocator import Allocator, CpuAllocator
from devir.runtime.memory.layout import StridedView


class _DriverAllocator(Allocator):
    _is_pinned = False

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self._driver, self._ordinal = driver, ordinal
        self._handles: dict[int, Handle] = {}

    def allocate(self, nbytes: int) -> int:
        with self._driver.on(self._ordinal):
            handle = self._driver.allocate(nbytes, self._is_pinned)
        self._handles[handle.value] = handle
        return handle.value

    def free(self, address: int) -> None:
        del self._handles[address]


class PinnedAllocator(_DriverAllocator, CpuAllocator):
    """Host memory that GPUs can copy while the host goes on."""

    _is_pinned = True


class DeviceAllocator(_DriverAllocator):
    """Its copies run in the default stream, and have ended when they return."""

    def __init__(self, driver: Driver, ordinal: int, is_current: Callable[[], bool]) -> None:
        super().__init__(driver, ordinal)
        self._is_current = is_current
        self.is_real = not driver.is_emulated

    def is_current(self) -> bool:
        return self._is_current()

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        with self._driver.on(self._ordinal):
            yield
        self.finish()

    def finish(self) -> None:
        with self._driver.on(self._ordinal):
            self._driver.finish_stream(DEFAULT_STREAM)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        with self._finishing():
            self._driver.copy(target, source, nbytes, Direction.UPLOAD, DEFAULT_STREAM)

    def download(self, target: int, source: int, nbytes: int) -> None:
        with self._finishing():
            self._driver.copy(target, source, nbytes, Direction.DOWNLOAD, DEFAULT_STREAM)

    def gather(self, target: int, source: int, view: StridedView) -> None:
        with self._finishing():
            self._driver.gather(target, source, view, DEFAULT_STREAM)

    def receive(self, target: int, peer: Allocator, source: int, nbytes: int) -> None:
        if not isinstance(peer, DeviceAllocator):
            super().receive(target, peer, source, nbytes)
            return
        peer.finish()
        with self._finishing():
            self._driver.copy_from_peer(target, source, peer._ordinal, nbytes, DEFAULT_STREAM)
