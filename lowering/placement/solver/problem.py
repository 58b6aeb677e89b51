"""Placement as numbers, and its solution by minimum cuts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.lowering.placement.solver.min_cut import SINK, SOURCE, source_side

Labels = NDArray[np.intp]

# Other starts help to escape a local optimum. Each spends ops times devices of this, which bounds their time.
_RESTART_BUDGET = 50_000


class Problem:
    """Give each op a device, both being numbers, at the least cost.

    Op `i` costs `running[i][d]` on device `d`. Its result costs `moving[i][d]` once for each other device `d`
    that runs any of the ops `readers[i]`. Only ops that are `free` may move.
    """

    def __init__(
        self,
        free: Sequence[bool],
        readers: Sequence[Sequence[int]],
        running: Sequence[Sequence[int]],
        moving: Sequence[Sequence[int]],
    ) -> None:
        total = sum(map(sum, running)) + sum(map(sum, moving))
        # Sums over edges count a cost once for each reader. Past int64, Python's integers take over.
        kind = np.int64 if total * (4 + 2 * max(map(len, readers))) < 2**62 else object
        self.free = np.array(free, bool)
        self.running, self.moving = np.array(running, kind), np.array(moving, kind)
        # A result is wanted where its holders are: its own op, and each reader.
        holders = [dict.fromkeys((op, *others)) for op, others in enumerate(readers)]
        self._results = np.repeat(np.arange(len(holders)), [len(ops) for ops in holders])
        self._holders = np.array([op for ops in holders for op in ops], np.intp)

    def cost(self, labels: Labels) -> int:
        ops = np.arange(len(labels))
        copied = self._present(labels, np.ones_like(self.free))
        copied[ops, labels] = False
        return int(self.running[ops, labels].sum() + self.moving[copied].sum())

    def solve(self, start: Sequence[int], candidates: Sequence[int]) -> Labels:
        """The best placement found. `start` has the free ops on `candidates`, and wins ties."""
        starts = [np.array(start, np.intp)]
        if len(candidates) > 2:
            restarts = _RESTART_BUDGET // (len(start) * len(candidates))
            starts += [np.where(self.free, device, starts[0]) for device in candidates[:restarts]]
        return min((self._improve(labels, candidates) for labels in starts), key=self.cost)

    def _improve(self, labels: Labels, candidates: Sequence[int]) -> Labels:
        """Each step moves the best set of ops to one device (alpha-expansion), and only for a gain.

        With two candidates the cost is submodular, so one step for each reaches the optimum. With more, it
        stops when no step helps.
        """
        step, settled = 0, 0
        while settled < len(candidates) and self.cost(labels):
            device = candidates[step % len(candidates)]
            moved = self._best_move(labels, device)
            labels[moved] = device
            step += 1
            settled = 1 if moved.any() and len(candidates) > 2 else settled + 1
        return labels

    def _present(self, labels: Labels, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each result and device, whether one of the ops `among` holds the result there."""
        present, counted = np.zeros(self.moving.shape, bool), among[self._holders]
        present[self._results[counted], labels[self._holders[counted]]] = True
        return present

    def _best_move(self, labels: Labels, device: int) -> NDArray[np.bool_]:
        """The ops to move to `device`: those on the source's side of a minimum cut."""
        movable = self.free & (labels != device)
        if not movable.any():
            return movable
        first_op = 2
        count = first_op + len(labels)
        edges: list[list[NDArray[Any]]] = []

        def connect(tails: Any, heads: Any, capacities: NDArray[Any]) -> None:
            edges.append(list(np.broadcast_arrays(tails, heads, capacities)))

        # Below, a result is charged on every device that holds it. Here its own device is refunded.
        ops, own = np.flatnonzero(movable), self.running - self.moving
        gain = own[ops, labels[ops]] - own[ops, device]
        connect(SOURCE, first_op + ops[gain > 0], gain[gain > 0])
        connect(first_op + ops[gain < 0], SINK, -gain[gain < 0])

        held_anyway = self._present(labels, ~movable)
        counted = movable[self._holders]
        results, holders = self._results[counted], self._holders[counted]
        for place in range(self.moving.shape[1]):
            # One extra node for each result stands for its charge on `place`, however many ops want it there.
            at_stake = ~held_anyway[results, place] & ((labels[holders] == place) | (place == device))
            charged, inverse = np.unique(results[at_stake], return_inverse=True)
            nodes, charges = count + np.arange(len(charged)), self.moving[charged, place]
            count += len(charged)
            if place == device:  # paid if any holder moves
                connect(first_op + holders[at_stake], nodes[inverse], charges[inverse])
                connect(nodes, SINK, charges)
            else:  # paid if any holder stays
                connect(SOURCE, nodes, charges)
                connect(nodes[inverse], first_op + holders[at_stake], charges[inverse])
        tails, heads, capacities = map(np.concatenate, zip(*edges, strict=True))
        return source_side(count, tails, heads, capacities)[first_op : first_op + len(labels)]
