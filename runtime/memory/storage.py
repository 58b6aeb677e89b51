"""Blocks of memory on a device, and who keeps them alive."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import Device
from devir.runtime.errors import DeviceError
from devir.runtime.memory.allocator import Allocator, allocator_for


class Storage:
    """`nbytes` bytes at `address`. `release` runs when the last reference goes; `owner` lives until then."""

    __slots__ = ("_owner", "_release", "address", "allocator", "device", "is_shared", "nbytes", "readonly")

    def __init__(
        self,
        address: int,
        nbytes: int,
        device: Device,
        *,
        release: Callable[[], object] | None = None,
        owner: object = None,
        readonly: bool = False,
        allocator: Allocator | None = None,
    ) -> None:
        self._release = release
        self._owner = owner
        self.address = address
        self.nbytes = nbytes
        self.device = device
        self.readonly = readonly
        self.allocator = allocator  # None for another library's memory
        self.is_shared = False

    def __del__(self) -> None:
        if self._release is not None:
            self._release()

    def __reduce__(self) -> Any:
        raise TypeError("a Storage owns its memory, so it cannot be copied or pickled")

    @staticmethod
    def allocate(nbytes: int, device: Device, allocator: Allocator | None = None) -> Storage:
        """Uninitialized memory, by default from the allocator of `device`."""
        allocator = allocator or allocator_for(device)
        try:
            address = allocator.allocate(max(nbytes, 1))
        except MemoryError:
            raise out_of_memory(nbytes, device) from None
        return Storage(address, nbytes, device, release=lambda: allocator.free(address), allocator=allocator)

    def check_current(self) -> None:
        """Raise if this is the memory of a device that has gone, or that an emulated one hides."""
        if self.allocator is not None and not self.allocator.is_current():
            which = "a real" if self.allocator.is_real else "another, emulated"
            raise DeviceError(
                f"this tensor is on {which} {self.device}, which is not the one in use now; move tensors "
                "to the CPU before a devir.emulate_cuda block starts or ends"
            )

    def share(self) -> None:
        """Note that another library uses this memory from now on, in streams that devir does not know."""
        self.is_shared = True
        if self.allocator is not None:
            self.allocator.finish()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self.device.is_cpu:
            raise DeviceError(f"the host cannot read memory on {self.device}; copy it with .to('cpu')")
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.nbytes,),
            "data": (self.address, self.readonly),
        }

    def bytes(self) -> NDArray[np.uint8]:
        """Host memory as an array, which keeps this storage alive."""
        return np.asarray(self)


def out_of_memory(nbytes: int, device: Device) -> DeviceError:
    return DeviceError(f"cannot allocate {nbytes:,} bytes on {device}: out of memory; use smaller sizes")


def copy_bytes(target: int, target_device: Device, source: int, source_device: Device, nbytes: int) -> None:
    if nbytes == 0:
        return
    if source_device.is_cpu:
        allocator_for(target_device).upload(target, source, nbytes)
    elif target_device.is_cpu:
        allocator_for(source_device).download(target, source, nbytes)
    else:
        allocator_for(target_device).receive(target, allocator_for(source_device), source, nbytes)


class _Loan(Storage):
    __slots__ = ()

    def share(self) -> None:
        super().share()
        # A GPU may still be reading it when it is dropped. Freeing waits for that, and lending would not.
        if not self.device.is_cpu:
            self._release = None


class Recycler:
    """Lends storage, and keeps the last few blocks that came back, whose pages are already mapped."""

    def __init__(self, capacity: int) -> None:
        # Blocks come back from destructors, in any thread at any time, where taking a lock could deadlock.
        # A deque's operations are atomic.
        self._spare: collections.deque[Storage] = collections.deque(maxlen=capacity)

    def lend(self, nbytes: int, device: Device) -> Storage:
        block = self._take(nbytes, device) or self._allocate(nbytes, device)
        spare = weakref.ref(self._spare)

        def give_back() -> None:
            if (blocks := spare()) is not None:
                blocks.append(block)

        return _Loan(block.address, nbytes, device, release=give_back, owner=block, allocator=block.allocator)

    def _allocate(self, nbytes: int, device: Device) -> Storage:
        try:
            return Storage.allocate(nbytes, device)
        except DeviceError:
            self.clear()
            return Storage.allocate(nbytes, device)

    def clear(self) -> None:
        self._spare.clear()

    def _take(self, nbytes: int, device: Device) -> Storage | None:
        for _ in range(len(self._spare)):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if nbytes <= block.nbytes <= 2 * nbytes and block.device == device:
                return block
            self._spare.appendleft(block)
        return None
