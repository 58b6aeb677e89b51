"""The memory of emulated GPUs: host memory, with an account of whose it is."""

from __future__ import annotations

import bisect
import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from devir.runtime.device import CPU
from devir.runtime.errors import DeviceError, ExecutionError
from devir.runtime.execute.weights import padded
from devir.runtime.memory.allocator import CpuAllocator
from devir.runtime.memory.storage import Storage

# Fresh memory is NaN in every float type, and -1 in every integer type.
POISON = 0xFF
PINNED = -1  # in place of an ordinal


@dataclass(eq=False)
class Block:
    """Queued work holds its blocks, as CUDA waits for it before it frees one."""

    storage: Storage
    ordinal: int
    is_freed: bool = False
    # For each stream that has used it, what `streams` needs in order to find races.
    uses: dict[Any, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return "pinned host memory" if self.ordinal == PINNED else f"cuda:{self.ordinal}"


class Access(NamedTuple):
    block: Block
    start: int
    end: int
    writes: bool


class Memory:
    def __init__(self, count: int, capacity: int) -> None:
        self._capacity, self._used = capacity, [0] * count
        self._host = CpuAllocator()
        self._blocks: dict[int, Block] = {}
        self._addresses: list[int] = []  # sorted
        # The garbage collector may free in the middle of anything, so it only leaves a note.
        self._freed: collections.deque[int] = collections.deque()
        self.free = self._freed.append

    def allocate(self, nbytes: int, ordinal: int) -> int:
        if ordinal != PINNED and self.used(ordinal) + padded(nbytes) > self._capacity:
            raise MemoryError
        self.collect()
        try:
            storage = Storage.allocate(nbytes, CPU, self._host)
        except DeviceError:
            raise MemoryError from None
        storage.bytes().fill(POISON)
        if ordinal != PINNED:
            self._used[ordinal] += padded(nbytes)
        self._blocks[storage.address] = Block(storage, ordinal)
        bisect.insort(self._addresses, storage.address)
        return storage.address

    def used(self, ordinal: int) -> int:
        self.collect()
        return self._used[ordinal]

    def collect(self) -> None:
        while self._freed:
            block = self._blocks.pop(self._freed.popleft())
            block.is_freed = True
            del self._addresses[bisect.bisect_left(self._addresses, block.storage.address)]
            if block.ordinal != PINNED:
                self._used[block.ordinal] -= padded(block.storage.nbytes)

    def find(self, address: int) -> Block | None:
        self.collect()
        position = bisect.bisect_right(self._addresses, address)
        block = self._blocks[self._addresses[position - 1]] if position else None
        return block if block and address < block.storage.address + block.storage.nbytes else None

    def access(
        self, what: str, ordinal: int, address: int, nbytes: int, writes: bool = False
    ) -> list[Access]:
        """Raise unless these bytes are all in one block of the device. Nothing is accessed in 0 bytes."""
        if nbytes == 0:
            return []
        block = self.find(address)
        if block is None or block.ordinal != ordinal:
            wanted = "host memory" if ordinal == PINNED else f"memory on cuda:{ordinal}"
            found = (
                f"points to {block.place}"
                if block
                else "is host memory, freed, or on a GPU that is not in use"
            )
            raise violation(f"{what} needs {wanted}, but its address {address:#x} {found}")
        room = block.storage.address + block.storage.nbytes - address
        if not 0 < nbytes <= room:
            raise violation(
                f"{what} is out of bounds: it takes {nbytes:,} bytes where {room:,} are allocated"
            )
        return [Access(block, address, address + nbytes, writes)]


def violation(message: str) -> ExecutionError:
    return ExecutionError(f"emulated CUDA: {message}")
