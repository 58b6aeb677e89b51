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

import numpy as np
import torch

from devir.runtime.device import CPU
from devir.runtime.memory.storage import Storage

Program = Callable[..., Any]

# A weight stays an argument once it has so often changed within so few calls of being packed.
MOST_CHANGES, FEW_CALLS = 3, 50
# With more sets of weights than this alive, all stay arguments.
MOST_PROGRAMS = 128
# How many places of each weight are compared on every call.
SAMPLES = 4


class _Samples:
    """A few bytes of each tensor on the CPU. They show most writes that PyTorch does not count."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses: list[int] = []
        self._owners: list[int] = []
        for position, tensor in enumerate(tensors):
            for sample in range(SAMPLES if tensor.is_cpu and tensor.numel() else 0):
                index = np.unravel_index((tensor.numel() - 1) * sample // (SAMPLES - 1), tuple(tensor.shape))
                offset = sum(int(at) * stride for at, stride in zip(index, tensor.stride(), strict=True))
                first = tensor.data_ptr() + offset * tensor.element_size()
                addresses += range(first, first + tensor.element_size())
                self._owners += [position] * tensor.element_size()
        # One array spans them all, so that one NumPy call reads them. What lies between is never touched.
        start, end = min(addresses, default=1), max(addresses, default=0) + 1
        self._memory = Storage(start, end - start, CPU, readonly=True).bytes()
        self._offsets = np.array(addresses, np.int64) - start
        self._bytes = self._memory[self._offsets].tobytes()

    def changed(self) -> set[int]:
        now = self._memory[self._offsets].tobytes()
        if now == self._bytes:
            return set()
        return {owner for owner, a, b in zip(self._owners, now, self._bytes, strict=True) if a != b}


class _Packed:
    """A program, and what its weights were when they were packed."""

    def __init__(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        self.calls = 0
        self._stamps = _stamps(tensors)
        # While their memory is held, no other tensor can get its address.
        self.held: list[Any] = [program, _Samples(tensors), [each.untyped_storage() for each in tensors]]
        self._tensors = [weakref.ref(each, lambda _, held=self.held: held.clear()) for each in tensors]  # type: ignore[misc]

    def program_for(self, tensors: Sequence[torch.Tensor]) -> Program | None:
        """`tensors` have the ids of its own, and so are its own unless one of those has died."""
        held = self.held[:]
        if not held or _stamps(tensors) != self._stamps or held[1].changed():
            return None
        self.calls += 1
        return held[0]

    def changed(self) -> set[int]:
        tensors, held = [reference() for reference in self._tensors], self.held[:]
        found = {
            at for at, each in enumerate(tensors) if each is None or _stamps([each]) != [self._stamps[at]]
        }
        return found or held[1].changed()


def _stamps(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


class PackedPrograms:
    """`build` compiles with the weights at some positions packed. `first` has all of `weights` packed."""

    def __init__(
        self,
        build: Callable[[Mapping[int, torch.Tensor]], Program],
        weights: Sequence[torch.Tensor],
        first: Program,
    ) -> None:
        self._build, self._lock = build, threading.Lock()
        self._changes: collections.Counter[int] = collections.Counter()
        # The positions that are packed, those that are not, and the programs by the ids of the former.
        self._choice = (
            list(range(len(weights))),
            list[int](),
            {tuple(map(id, weights)): _Packed(first, weights)},
        )

    def __call__(self, arguments: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        while True:
            packed, passed, programs = self._choice
            tensors = [weights[at] for at in packed] if passed else weights
            entry = programs.get(tuple(map(id, tensors)))
            if entry is not None and (program := entry.program_for(tensors)):
                return program(*arguments, *[weights[at] for at in passed])
            with self._lock:
                if self._choice[2] is programs:
                    self._renew(weights)

    def _renew(self, weights: Sequence[torch.Tensor]) -> None:
        was_packed, _, old = self._choice
        programs = {}
        for key, entry in old.items():
            if not (changed := entry.changed()):
                programs[key] = entry
            elif entry.calls < FEW_CALLS:
                self._changes.update(was_packed[at] for at in changed)
        packed = [
            at for at in was_packed if self._changes[at] < MOST_CHANGES and not weights[at].is_inference()
        ]
        packed = packed if len(programs) < MOST_PROGRAMS else []
        tensors = [weights[at] for at in packed]
        entry = _Packed(self._build(dict(zip(packed, tensors, strict=True))), tensors)
        programs = (programs if packed == was_packed else {}) | {tuple(map(id, tensors)): entry}
        self._choice = packed, sorted(set(range(len(weights))) - set(packed)), programs
