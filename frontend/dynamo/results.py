"""Results in PyTorch's own memory, which the code after a graph may resize or share like any other."""

from __future__ import annotations

import collections
import math
import sys
from typing import Any

import torch

from devir.frontend.torch_internals import storage_holders
from devir.runtime.interop.adapter import Allocation, Maker
from devir.runtime.interop.numpy_adapter import RECYCLED_BYTES
from devir.runtime.interop.torch_adapter import TorchAdapter
from devir.runtime.memory import layout
from devir.runtime.memory.storage import Recycler

_CPU = torch.device("cpu")


class OwningAdapter(TorchAdapter):
    """One for each program. It uses large storages again once they are dropped, which spares page faults."""

    def __init__(self, results: int) -> None:
        # A loop that rebinds a name holds one call's results while it makes the next, hence two sets.
        self._lent: collections.deque[torch.UntypedStorage] = collections.deque(maxlen=2 * results)

    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        shape, dtype, nbytes = result.shape, getattr(torch, result.dtype.name), result.nbytes
        strides = layout.dense_strides(shape)

        def small() -> tuple[Any, int]:
            tensor = torch.empty(shape, dtype=dtype, device=_CPU)
            return tensor, tensor.data_ptr()

        def large() -> tuple[Any, int]:
            storage = self._dropped(nbytes) or torch.UntypedStorage(nbytes, device=_CPU)
            tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
            self._lent.append(storage)
            return tensor, tensor.data_ptr()

        return small if math.prod(shape) * dtype.itemsize == nbytes < RECYCLED_BYTES else large

    def _dropped(self, nbytes: int) -> torch.UntypedStorage | None:
        """A deque's operations are atomic, so no two threads look at one storage."""
        for _ in range(len(self._lent)):
            try:
                storage = self._lent.pop()
            except IndexError:
                break
            # The references are this variable's and the argument's.
            is_dropped = not storage_holders(storage) and sys.getrefcount(storage) <= 2
            if is_dropped and storage.nbytes() == nbytes and storage.resizable() and not storage.is_shared():
                return storage
            self._lent.appendleft(storage)
        return None
