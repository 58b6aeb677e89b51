"""Puts a plan's weights where its kernels read them. Programs with equal weights share one copy."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.allocator import Allocator, allocator_for
from devir.runtime.device import CPU, Device
from devir.runtime.plan import ALIGNMENT, Plan, Slot, Weight
from devir.runtime.storage import Storage, copy_bytes


@dataclass(frozen=True)
class Resident:
    """A weight's bytes, dense and aligned on some device, and their SHA-256 in hexadecimal."""

    storage: Storage
    digest: str

    def on_host(self) -> NDArray[np.uint8]:
        storage = self.storage
        if not storage.device.is_cpu:
            storage = Storage.allocate(storage.nbytes, CPU)
            copy_bytes(storage.address, CPU, self.storage.address, self.storage.device, storage.nbytes)
        return storage.bytes()


class Weights:
    """Arrays are copied to host memory at once, and move to their devices in `upload`.

    A `Resident` in place of an array, such as a part of a mapped file, is used where it lies.
    """

    def __init__(self, plan: Plan, arrays: Mapping[str, NDArray[Any] | Resident]) -> None:
        self._bindings = [binding for binding in plan.bindings if isinstance(binding, Weight)]
        self._placed: dict[Device, dict[str, Resident]] = {}
        for device in dict.fromkeys(weight.device for weight in self._bindings):
            named = {weight.name: arrays[weight.name] for weight in self._bindings if weight.device == device}
            residents = {name: each for name, each in named.items() if isinstance(each, Resident)}
            rest = {name: each for name, each in named.items() if not isinstance(each, Resident)}
            self._placed[device] = residents | _from_arrays(rest)

    def upload(self) -> dict[Slot, int]:
        """The address of each weight on its device."""
        for device, named in self._placed.items():
            if any(each.storage.device != device for each in named.values()):
                self._placed[device] = _moved(named, device)
        return {each.slot: self._placed[each.device][each.name].storage.address for each in self._bindings}

    def residents(self) -> dict[str, Resident]:
        return {name: each for named in self._placed.values() for name, each in named.items()}

    @property
    def nbytes(self) -> dict[Device, int]:
        """The memory that they take on each device."""
        return {
            device: sum({each.digest: padded(each.storage.nbytes) for each in named.values()}.values())
            for device, named in self._placed.items()
        }


def padded(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


def _dense(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def _from_arrays(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Resident]:
    digests = {name: hashlib.sha256(_dense(array).data).hexdigest() for name, array in arrays.items()}
    sources = {digests[name]: array for name, array in arrays.items()}
    sizes = {digest: array.nbytes for digest, array in sources.items()}
    found = _gather(CPU, sizes, lambda digest, target: np.copyto(target.bytes(), _dense(sources[digest])))
    return {name: found[digest] for name, digest in digests.items()}


def _moved(named: Mapping[str, Resident], device: Device) -> dict[str, Resident]:
    sources = {each.digest: each.storage for each in named.values()}

    def fill(digest: str, target: Storage) -> None:
        copy_bytes(target.address, device, sources[digest].address, sources[digest].device, target.nbytes)

    found = _gather(device, {digest: source.nbytes for digest, source in sources.items()}, fill)
    return {name: found[each.digest] for name, each in named.items()}


@dataclass(frozen=True, eq=False)
class _Block:
    """Weights side by side in one allocation, which lets small ones lie in huge pages too."""

    allocator: Allocator
    storage: Storage
    offsets: dict[str, int]  # by digest

    def resident(self, digest: str, nbytes: int) -> Resident:
        address = self.storage.address + self.offsets[digest]
        return Resident(Storage(address, nbytes, self.storage.device, owner=self), digest)


# Not a WeakSet, which cannot be read while another thread adds to it.
_blocks: set[weakref.ref[_Block]] = set()


def _gather(
    device: Device, sizes: Mapping[str, int], fill: Callable[[str, Storage], object]
) -> dict[str, Resident]:
    """The weights with these digests on `device`. `fill` writes each one that is not there yet."""
    allocator, missing = allocator_for(device), dict(sizes)
    found: dict[str, Resident] = {}
    for reference in _blocks.copy():
        block = reference()
        if block is not None and block.allocator is allocator and block.storage.device == device:
            common = missing.keys() & block.offsets.keys()
            # A block is freed whole, so a few common constants must not keep a dropped model alive.
            if 2 * sum(padded(missing[digest]) for digest in common) >= block.storage.nbytes:
                found |= {digest: block.resident(digest, missing.pop(digest)) for digest in common}
    if missing:
        offsets, end = {}, 0
        for digest, nbytes in missing.items():
            offsets[digest], end = end, end + padded(nbytes)
        block = _Block(allocator, Storage.allocate(end, device), offsets)
        for digest, nbytes in missing.items():
            found[digest] = block.resident(digest, nbytes)
            fill(digest, found[digest].storage)
        _blocks.add(weakref.ref(block, _blocks.discard))
    return found
