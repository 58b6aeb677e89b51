"""Puts a program's weights where its kernels read them. Programs with equal weights share one copy."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.runtime.device import CPU, Device
from devir.runtime.memory.allocator import Allocator, allocator_for, trim_heap
from devir.runtime.memory.storage import Storage
from devir.runtime.parallel import map_in_threads
from devir.runtime.plan import ALIGNMENT, Plan, Weight

Map = Callable[..., Iterable[Any]]  # `map`, or one that uses threads

_PART_BYTES = 1 << 20
# The arrays that have been copied go back to the system once they add up to this.
_TRIM_BYTES = 16 << 20
# Each has one weight in memory twice while it copies that.
_MOST_THREADS = 4


@dataclass(frozen=True)
class Resident:
    """A weight's bytes, dense and aligned on some device, and their SHA-256 in hexadecimal."""

    storage: Storage
    digest: str

    def on_host(self) -> NDArray[np.uint8]:
        """It goes through the weight's own allocator, which need not be its device's any longer."""
        source = self.storage
        if source.device.is_cpu:
            return source.bytes()
        copy = Storage.allocate(source.nbytes, CPU)
        assert source.allocator is not None
        source.allocator.download(copy.address, source.address, source.nbytes)
        return copy.bytes()


class Weights:
    """Arrays are copied to host memory at once, and move to their devices in `upload`.

    A `Resident` in place of an array, such as a part of a mapped file, is used where it lies. The
    dict that they come in is emptied, so that each array can be freed as soon as it has been copied.
    """

    def __init__(self, plans: Iterable[Plan], arrays: dict[str, Any], threads: int) -> None:
        bindings = [each for plan in plans for each in plan.bindings if isinstance(each, Weight)]
        named: dict[Device, dict[str, Any]] = {}
        for weight in bindings:
            named.setdefault(weight.device, {})[weight.name] = arrays[weight.name]
        arrays.clear()
        mapped = functools.partial(map_in_threads, min(threads, _MOST_THREADS))
        self._placed = {device: _resident(each, mapped) for device, each in named.items()}

    def upload(self) -> None:
        """Put each weight on its device, as that is now."""
        for device in self._placed:
            if not device.is_cpu:
                self.move(device, self._placed[device], allocator_for(device))

    def move(self, device: Device, names: Iterable[str], allocator: Allocator) -> None:
        """Put these weights of `device` in the memory of `allocator`."""
        placed = self._placed.get(device, {})
        if stray := {name: placed[name] for name in names if placed[name].storage.allocator is not allocator}:
            self._placed[device] = placed | _moved(stray, device, allocator)

    def resident(self, name: str, device: Device) -> Resident:
        return self._placed[device][name]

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


def _dense_parts(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Its bytes in row-major order. A packed weight is often a view, which would take a whole copy."""
    if array.nbytes <= _PART_BYTES:
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if array.size and array.strides[-1:] == (array.itemsize,):
            array = array.view(f"V{array.shape[-1] * array.itemsize}")  # NumPy is slow at copying short rows.
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    else:
        for half in np.array_split(array.squeeze(), 2):
            yield from _dense_parts(half)


def _digest(array: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for part in _dense_parts(array):
        digest.update(part.data)
    return digest.hexdigest()


def _digests(weights: Mapping[str, Any], mapped: Map) -> dict[str, str]:
    """Of the arrays. Entries often have the same view of a weight, which is read once."""
    arrays = {name: each for name, each in weights.items() if not isinstance(each, Resident)}
    views = {name: (each.ctypes.data, each.dtype, each.shape, each.strides) for name, each in arrays.items()}
    distinct = {views[name]: each for name, each in arrays.items()}
    digests = dict(zip(distinct, mapped(_digest, distinct.values()), strict=True))
    return {name: digests[view] for name, view in views.items()}


def _resident(weights: dict[str, Any], mapped: Map) -> dict[str, Resident]:
    """It takes the arrays out of `weights`."""
    digests = _digests(weights, mapped)
    sources = {digest: weights.pop(name) for name, digest in digests.items()}
    sizes = {digest: array.nbytes for digest, array in sources.items()}

    freed = 0

    def fill(digest: str, target: Storage) -> None:
        nonlocal freed
        rest = target.bytes()
        for part in _dense_parts(sources.pop(digest)):
            rest[: len(part)], rest = part, rest[len(part) :]
        if (freed := freed + target.nbytes) >= _TRIM_BYTES:
            trim_heap()
            freed = 0

    found = _gather(CPU, allocator_for(CPU), sizes, fill, mapped)
    return weights | {name: found[digest] for name, digest in digests.items()}


def _moved(named: Mapping[str, Resident], device: Device, allocator: Allocator) -> dict[str, Resident]:
    sources = {each.digest: each for each in named.values()}

    def fill(digest: str, target: Storage) -> None:
        source = sources[digest].on_host()
        allocator.upload(target.address, source.ctypes.data, target.nbytes)

    found = _gather(
        device, allocator, {digest: each.storage.nbytes for digest, each in sources.items()}, fill
    )
    return {name: found[each.digest] for name, each in named.items()}


@dataclass(frozen=True, eq=False)
class _Block:
    """Weights side by side in one allocation, which lets small ones lie in huge pages too."""

    allocator: Allocator
    storage: Storage
    offsets: dict[str, int]  # by digest

    def resident(self, digest: str, nbytes: int) -> Resident:
        address = self.storage.address + self.offsets[digest]
        return Resident(
            Storage(address, nbytes, self.storage.device, owner=self, allocator=self.allocator), digest
        )


# Not a WeakSet, which cannot be read while another thread adds to it.
_blocks: set[weakref.ref[_Block]] = set()


def _gather(
    device: Device,
    allocator: Allocator,
    sizes: Mapping[str, int],
    fill: Callable[[str, Storage], object],
    mapped: Map = map,
) -> dict[str, Resident]:
    """The weights with these digests on `device`. `fill` writes each one that is not there yet."""
    missing = dict(sizes)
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
        block = _Block(allocator, Storage.allocate(end, device, allocator), offsets)
        found |= {digest: block.resident(digest, nbytes) for digest, nbytes in missing.items()}
        list(mapped(fill, missing, [found[digest].storage for digest in missing]))
        _blocks.add(weakref.ref(block, _blocks.discard))
    return found
