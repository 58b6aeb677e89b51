"""The tensors that a program keeps between calls."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from devir.runtime.device import CPU
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.backend import Session
from devir.runtime.execute.weights import Resident, Weights
from devir.runtime.memory.allocator import allocator_for
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import Plan, State


class States:
    """Whoever runs the program holds `lock`. Memory on the devices is first taken in `place`."""

    def __init__(self, plans: Iterable[Plan], weights: Weights, saved: Mapping[str, Resident]) -> None:
        self.declared: dict[str, State] = {}
        self.placed: dict[str, Storage] = {}
        self.lock = threading.RLock()
        self.sessions: list[Session] = []  # of the one context whose calls use the state
        self._weights = weights
        self._saved = dict(saved)  # what a saved program's state was, until it is placed
        for state in (each for plan in plans for each in plan.bindings if isinstance(each, State)):
            first, start = self.declared.setdefault(state.name, state), self._current(state.name)
            sizes = {state.nbytes, first.nbytes, start.storage.nbytes if start else state.nbytes}
            if len(sizes) > 1 or state.device != first.device:
                raise ArgumentError(f"the state '{state.name}' has two sizes or devices; compile it again")

    def place(self) -> None:
        """Put each state on its device, as that is now."""
        self._finish_calls()
        for name, state in self.declared.items():
            allocator, old = allocator_for(state.device), self.placed.get(name)
            if old is None or old.allocator is not allocator:
                new = Storage.allocate(state.nbytes, state.device, allocator)
                _fill(new, self._current(name))
                self.placed[name] = new
        self._saved = {}

    def reset(self) -> None:
        with self.lock:
            self._saved = {}
            self._restore({})

    def snapshot(self) -> dict[str, Resident]:
        """Copies on the host of those that may have changed."""
        with self.lock:
            self._finish_calls()
            return self._saved | {
                name: _copy(storage) for name, storage in self.placed.items() if storage.nbytes
            }

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Callable[[], None]]:
        """Gives a function that undoes the calls made in the block, and calls it at the end."""
        with self.lock:
            before = self.snapshot()
            try:
                yield lambda: self._restore(before)
            finally:
                self._restore(before)

    def _finish_calls(self) -> None:
        for session in self.sessions:
            session.finish()

    def _restore(self, snapshot: Mapping[str, Resident]) -> None:
        self._finish_calls()
        for name, storage in self.placed.items():
            _fill(storage, snapshot.get(name) or self._initial(name))

    def _initial(self, name: str) -> Resident | None:
        key = self.declared[name].initial
        return None if key is None else self._weights.resident(key, CPU)

    def _current(self, name: str) -> Resident | None:
        if name in self.placed:
            return Resident(self.placed[name], "")
        return self._saved.get(name) or self._initial(name)


def _copy(storage: Storage) -> Resident:
    assert storage.allocator is not None
    copy = Storage.allocate(storage.nbytes, CPU)
    storage.allocator.download(copy.address, storage.address, storage.nbytes)
    return Resident(copy, hashlib.sha256(copy.bytes().data).hexdigest())


def _fill(target: Storage, source: Resident | None) -> None:
    """With zeros if there is no source."""
    assert target.allocator is not None
    if target.nbytes:
        data = np.zeros(target.nbytes, np.uint8) if source is None else source.on_host()
        target.allocator.upload(target.address, data.ctypes.data, target.nbytes)
