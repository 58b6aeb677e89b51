"""Puts a plan's weights where its kernels read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import CPU, Device
from devir.runtime.plan import ALIGNMENT, Plan, Slot, Weight
from devir.runtime.storage import Storage, copy_bytes


class Weights:
    """One aligned block for each device. Each is filled on the host, and moves to its device in `upload`."""

    def __init__(self, plan: Plan, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._bindings = [binding for binding in plan.bindings if isinstance(binding, Weight)]
        self._offsets: dict[tuple[Device, str], int] = {}
        sizes: dict[Device, int] = {}
        for device, name in dict.fromkeys((weight.device, weight.name) for weight in self._bindings):
            offset = self._offsets[device, name] = sizes.get(device, 0)
            sizes[device] = offset + -(-arrays[name].nbytes // ALIGNMENT) * ALIGNMENT
        self.blocks = {device: Storage.allocate(nbytes, CPU) for device, nbytes in sizes.items()}
        for (device, name), offset in self._offsets.items():
            source = arrays[name]
            dtype = source.dtype.newbyteorder("=")
            np.copyto(np.ndarray(source.shape, dtype, self.blocks[device].bytes(), offset), source)

    def upload(self) -> dict[Slot, int]:
        """The address of each weight on its device."""
        for device, block in self.blocks.items():
            if block.device != device:
                resident = Storage.allocate(block.nbytes, device)
                copy_bytes(resident.address, device, block.address, block.device, block.nbytes)
                self.blocks[device] = resident
        return {
            weight.slot: self.blocks[weight.device].address + self._offsets[weight.device, weight.name]
            for weight in self._bindings
        }
