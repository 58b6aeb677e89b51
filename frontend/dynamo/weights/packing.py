"""Keeps a program's packed weights equal to the tensors that it is called with.

Dynamo passes parameters as inputs, and uses one graph for every instance of a module's class. So there is a
program for each set of tensors, which is compiled again when one of them has changed.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devir.frontend.dynamo.weights.watching import Watch
from devir.runtime.errors import ArgumentError
from devir.runtime.program import Program

# A weight stays an argument once it has so often changed within so few calls of being packed.
MOST_CHANGES, FEW_CALLS = 3, 50
# With more sets of weights than this alive, all stay arguments.
MOST_PROGRAMS = 128


class _Packed:
    """A program for as long as the storages of its `steady` weights live, and so keep their addresses.

    A weak reference to a tensor itself would make `swap_tensors` fail.
    """

    def __init__(
        self, program: Program, watch: Watch, weights: Sequence[torch.Tensor], steady: list[int]
    ) -> None:
        self.calls = 0
        self.passed = sorted(set(range(len(weights))) - set(watch.positions))
        self.written = [at for at, argument in enumerate(program.plan.arguments) if argument.written]
        self.held = held = [(program, watch)]
        self._weights = {
            at: weakref.ref(weights[at].untyped_storage(), lambda _: held.clear()) for at in steady
        }

    def dead(self) -> list[int]:
        return [at for at, weight in self._weights.items() if weight() is None]


class PackedPrograms:
    """`build` compiles with the weights at some positions packed. `first` has those that `watch` watches."""

    def __init__(
        self,
        build: Callable[[Mapping[int, torch.Tensor]], Program],
        weights: Sequence[torch.Tensor],
        watch: Watch,
        first: Program,
    ) -> None:
        self._build, self._lock = build, threading.Lock()
        self._changes: collections.Counter[int] = collections.Counter()
        # The positions of the weights that are worth packing, and the programs by the ids of those.
        steady = list(range(len(weights)))
        self._choice = steady, {_key(weights, steady): _Packed(first, watch, weights, steady)}

    def __call__(self, arguments: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        while True:
            steady, programs = self._choice
            changed: list[int] = []
            if (entry := programs.get(_key(weights, steady))) and (held := entry.held[:]):
                program, watch = held[0]
                if not (changed := watch.changed(weights)):
                    entry.calls += 1
                    if any(watch.shares_memory(arguments[at]) for at in entry.written):
                        raise ArgumentError("it writes to an input that shares memory with a packed weight")
                    return program(*arguments, *[weights[at] for at in entry.passed])
            with self._lock:
                if self._choice[1] is programs:
                    self._renew(weights, entry, changed)

    def only(self) -> tuple[Program, Watch]:
        """The first program, before there is any other."""
        (entry,) = self._choice[1].values()
        return entry.held[0]

    def _renew(self, weights: Sequence[torch.Tensor], stale: _Packed | None, changed: list[int]) -> None:
        was_steady, old = self._choice
        programs = {}
        for key, entry in old.items():
            if entry.held and entry is not stale:
                programs[key] = entry
            else:
                entry.held.clear()  # Its packed weights go before the next are made.
                self._changes.update((entry.dead() or changed) if entry.calls < FEW_CALLS else ())
        has_room = len(programs) < MOST_PROGRAMS
        steady = [at for at in was_steady if has_room and self._changes[at] < MOST_CHANGES]
        watch = Watch({at: weights[at] for at in steady})
        program = self._build({at: weights[at] for at in watch.positions})
        new = {_key(weights, steady): _Packed(program, watch, weights, steady)}
        self._choice = steady, (programs if steady == was_steady else {}) | new


def _key(weights: Sequence[torch.Tensor], positions: list[int]) -> tuple[int, ...]:
    return tuple(map(id, weights if len(positions) == len(weights) else map(weights.__getitem__, positions)))
