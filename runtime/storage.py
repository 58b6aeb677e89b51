"""Blocks of memory on a device, and who keeps them alive."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.allocator import allocator_for
from devir.runtime.device import CPU, Device
from devir.runtime.errors import DeviceError


class Storage:
    """`nbytes` bytes at `address`. `release` runs when the last reference goes; `owner` lives until then."""

    __slots__ = ("_owner", "_release", "address", "device", "nbytes", "readonly")

    def __init__(
        self,
        address: int,
        nbytes: int,
        device: Device,
        *,
        release: Callable[[], object] | None = None,
        owner: object = None,
        readonly: bool = False,
    ) -> None:
        self._release = release
        self._owner = owner
        self.address = address
        self.nbytes = nbytes
        self.device = device
        self.readonly = readonly

    def __del__(self) -> None:
        if self._release is not None:
            self._release()

    def __reduce__(self) -> Any:
        raise TypeError("a Storage owns its memory, so it cannot be copied or pickled")

    @staticmethod
    def allocate(nbytes: int, device: Device) -> Storage:
        """Uninitialized memory from the allocator of `device`."""
        allocator = allocator_for(device)
        try:
            address = allocator.allocate(max(nbytes, 1))
        except MemoryError:
            raise DeviceError(
                f"cannot allocate {nbytes:,} bytes on {device}: out of memory; use smaller sizes"
            ) from None
        return Storage(address, nbytes, device, release=lambda: allocator.free(address))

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


def copy_bytes(target: int, target_device: Device, source: int, source_device: Device, nbytes: int) -> None:
    if nbytes == 0:
        return
    if source_device.is_cpu:
        allocator_for(target_device).upload(target, source, nbytes)
    elif target_device.is_cpu:
        allocator_for(source_device).download(target, source, nbytes)
    else:
        staging = Storage.allocate(nbytes, CPU)
        copy_bytes(staging.address, CPU, source, source_device, nbytes)
        copy_bytes(target, target_device, staging.address, CPU, nbytes)


class Recycler:
    """Lends storage, and keeps the last few blocks that came back, whose pages are already mapped."""

    def __init__(self, capacity: int) -> None:
        # Blocks come back from destructors, in any thread at any time, where taking a lock could deadlock.
        # A deque's operations are atomic.
        self._spare: collections.deque[Storage] = collections.deque(maxlen=capacity)

    def lend(self, nbytes: int, device: Device) -> Storage:
        block = self._take(nbytes, device) or Storage.allocate(nbytes, device)
        spare = weakref.ref(self._spare)

        def give_back() -> None:
            if (blocks := spare()) is not None:
                blocks.append(block)

        return Storage(block.address, nbytes, device, release=give_back)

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
