"""The interface to a device's memory, and the CPU's implementation of it."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import Device
from devir.runtime.memory import layout
from devir.runtime.plan import ALIGNMENT

HUGE_PAGE = 2 << 20


class Allocator(abc.ABC):
    """One device's memory. Any thread may call it, and `free` may be called by the garbage collector."""

    # Whether other libraries can use its addresses.
    is_real = True

    def is_current(self) -> bool:
        """Whether its device's name still stands for this memory, which emulation changes."""
        return True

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

    @abc.abstractmethod
    def gather(self, target: int, source: int, view: layout.StridedView) -> None:
        """Make a dense copy, within this device, of the elements of a view that is not empty."""

    def finish(self) -> None:  # noqa: B027
        """Wait until tensors that came from other libraries hold their data."""

    def receive(self, target: int, peer: Allocator, source: int, nbytes: int) -> None:
        """Copy the memory of another device that is not the CPU to this one."""
        staging = np.empty(nbytes, np.uint8)
        peer.download(staging.ctypes.data, source, nbytes)
        self.upload(target, staging.ctypes.data, nbytes)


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

    def gather(self, target: int, source: int, view: layout.StridedView) -> None:
        dense = layout.StridedView(view.shape, layout.dense_strides(view.shape), view.itemsize)
        np.copyto(host_words(target, dense), host_words(source, view))


def host_words(address: int, view: layout.StridedView) -> NDArray[Any]:
    """Host memory as unsigned integers, for a view that is not empty."""
    start, nbytes = view.span()
    memory: Any = (ctypes.c_char * nbytes).from_address(address + start)
    strides = [stride * view.itemsize for stride in view.strides]
    return np.ndarray(view.shape, f"u{view.itemsize}", memory, -start, strides)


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


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps what lies scattered through the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def allocator_for(device: Device) -> Allocator:
    return device.type.backend.allocator(device)
