"""The interface to a device's memory, the CPU's implementation of it, and the registry by device type."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import DeviceError
from devir.runtime.plan import ALIGNMENT

HUGE_PAGE = 2 << 20


class Allocator(abc.ABC):
    """One device's memory. Any thread may call it, and `free` may be called by the garbage collector."""

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address, a multiple of ALIGNMENT, of `nbytes` > 0 bytes. Raises MemoryError when full."""

    @abc.abstractmethod
    def free(self, address: int) -> None:
        """Take back what `allocate` returned."""

    @abc.abstractmethod
    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Copy host memory to this device."""

    @abc.abstractmethod
    def download(self, target: int, source: int, nbytes: int) -> None:
        """Copy this device's memory to the host."""


class CpuAllocator(Allocator):
    """Host memory. Large blocks ask for huge pages, which spare TLB misses and most page faults."""

    def __init__(self) -> None:
        self._blocks: dict[int, NDArray[Any]] = {}

    def allocate(self, nbytes: int) -> int:
        block = _huge_block(nbytes) if nbytes >= HUGE_PAGE else _small_block(nbytes)
        address = block.ctypes.data
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    download = upload


def _small_block(nbytes: int) -> NDArray[Any]:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :]


def _huge_block(nbytes: int) -> NDArray[Any]:
    try:
        # Private, so that a forked child does not write into its parent's arena.
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # Only advice, which a kernel without huge pages rejects.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return block[start:]


AllocatorLookup = Callable[[Device], Allocator]

_cpu_allocator = CpuAllocator()
_lookups: dict[DeviceType, AllocatorLookup] = {DeviceType.CPU: lambda device: _cpu_allocator}


def register_allocator(device_type: DeviceType, lookup: AllocatorLookup | None) -> AllocatorLookup | None:
    """Let `lookup` find the allocator of each device of a type; None removes it. Returns the one before."""
    previous = _lookups.pop(device_type, None)
    if lookup is not None:
        _lookups[device_type] = lookup
    return previous


def allocator_for(device: Device) -> Allocator:
    """The back end of `device`."""
    if device.type not in _lookups:
        raise DeviceError(
            f"cannot use {device}: devir has no back end that runs on {device.type} devices; "
            "use the device 'cpu'"
        )
    return _lookups[device.type](device)
