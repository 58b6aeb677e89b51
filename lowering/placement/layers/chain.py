"""The placement of layers as numbers, and its solution by dynamic programming."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Indices = NDArray[np.intp]

# The search tells apart about this many ways to have filled the GPUs.
_CELLS = 1024


@dataclass(frozen=True)
class Chain:
    """Layers that each entry goes through in order. Device 0 is the CPU, and the others are GPUs.

    A layer is kept on one device, its home, and each entry runs it on a device of its own choice. The times
    of layers are indexed by layer, entry and device, and `start` and `finish` by entry and device.
    """

    nbytes: NDArray[np.int64]
    running: Times
    # To bring the layer's own data to a device that is not its home.
    fetching: Times
    # To bring the tensors in flight from another device.
    entering: Times
    start: Times
    finish: Times

    def homes(self, rooms: Sequence[int], cells: int = _CELLS) -> Indices:
        """The homes with the least time for one call of each entry, with at most `rooms` bytes on the GPUs.

        It extends partial choices by one layer at a time. Once there are more than `cells`, only the fastest
        is kept of those that fill the GPUs about equally, so the result is exact only up to then.
        """
        count = len(rooms) + 1
        levels = max(int(cells ** (1 / max(len(rooms), 1))), 1)
        limits = np.array(rooms, np.int64)
        times, used = self.start[None], np.zeros((1, len(rooms)), np.int64)
        survivors = []
        for layer, nbytes in enumerate(self.nbytes):
            costs = np.stack([self._costs(layer, home) for home in range(count)])
            times = (self._arrive(times, layer)[:, None] + costs).reshape(-1, *self.start.shape)
            used = np.repeat(used, count, axis=0)
            homes = np.arange(len(used)) % count
            used += nbytes * (homes[:, None] == np.arange(1, count))
            kept = np.flatnonzero((used <= limits).all(axis=1))
            if len(kept) > cells:
                kept = kept[_ranking(times[kept], used[kept])]
                filling = used[kept] // (limits // levels + 1) @ levels ** np.arange(len(rooms))
                kept = np.sort(kept[np.unique(filling * count + homes[kept], return_index=True)[1]])
            times, used = times[kept], used[kept]
            survivors.append(kept)
        best, chosen = _ranking(times + self.finish, used)[0], []
        for kept in reversed(survivors):
            best, home = divmod(kept[best], count)
            chosen.append(home)
        return np.array(chosen[::-1], np.intp)

    def route(self, homes: Indices, barred: NDArray[np.bool_] | None = None) -> tuple[Times, Indices]:
        """Each entry's least time, and its device for each layer. `barred` is indexed as `running` is."""
        times, before = self.start, []
        for layer, home in enumerate(homes):
            before.append(times)
            times = self._arrive(times, layer) + self._costs(layer, home)
            times = times if barred is None else np.where(barred[layer], np.inf, times)
        times = times + self.finish
        entries, current = np.arange(len(times)), times.argmin(axis=1)
        devices = np.zeros((len(homes), len(times)), np.intp)
        for layer in reversed(range(len(homes))):
            devices[layer], earlier = current, before[layer]
            stays = earlier[entries, current] <= earlier.min(axis=1) + self.entering[layer, entries, current]
            current = np.where(stays, current, earlier.argmin(axis=1))
        return times.min(axis=1), devices

    def _arrive(self, times: Times, layer: int) -> Times:
        return np.minimum(times, times.min(axis=-1, keepdims=True) + self.entering[layer])

    def _costs(self, layer: int, home: int) -> Times:
        is_away = np.arange(self.start.shape[1]) != home
        return self.running[layer] + np.where(is_away, self.fetching[layer], 0)


def _ranking(times: Times, used: NDArray[np.int64]) -> Indices:
    """The fastest first, then those that take the least memory, then those that prefer the first GPUs."""
    return np.lexsort((used.sum(axis=1), times.min(axis=-1).sum(axis=-1)))
