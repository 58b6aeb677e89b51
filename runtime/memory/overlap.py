"""Where the elements of a caller's tensor lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from devir.runtime.device import CPU
from devir.runtime.memory.layout import extent, is_dense
from devir.runtime.memory.storage import Storage

# Whether two views share an element is NP-complete. Those that take longer than this count as overlapping.
_MOST_WORK = 1 << 16


class Place(NamedTuple):
    """Where a tensor's elements are. The strides count bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    is_writable: bool = True

    def bounds(self) -> tuple[int, int]:
        first, last = extent(tuple(self.shape), tuple(self.strides))
        return self.address + first, self.address + last + self.itemsize

    def repeats(self) -> bool:
        """Whether it may hold one element twice."""
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def layout(self) -> tuple[int, ...]:
        """Equal for tensors of which the same reshapes are views, and empty for a dense one.

        It lists the dimensions from the innermost, each that follows a gap after its negated stride.
        """
        if is_dense((*self.shape, self.itemsize), (*self.strides, 1)):
            return ()
        found, reach = [], self.itemsize
        for dim in sorted(range(len(self.shape)), key=self.strides.__getitem__):
            if self.shape[dim] > 1:
                found += (
                    [dim] if self.strides[dim] == reach else [-abs(self.strides[dim] // self.itemsize), dim]
                )
                reach = self.strides[dim] * self.shape[dim]
        return tuple(found)

    def meets(self, other: Place) -> bool:
        try:
            return np.shares_memory(self._array(), other._array(), max_work=_MOST_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _array(self) -> Any:
        """For its addresses alone, which may be a GPU's."""
        start, end = self.bounds()
        memory = Storage(start, end - start, CPU).bytes()
        return np.ndarray(tuple(self.shape), f"V{self.itemsize}", memory, self.address - start, self.strides)
