"""The tensors that a program keeps between calls."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from devir.runtime.device import CPU
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.weights import Resident, Weights
from devir.runtime.memory.allocator import allocator_for
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import Plan, Slot, State


class States:
    """Whoever runs the program holds `lock`. Memory on the devices is first taken in `place`."""

    def __init__(self, plan: Plan, weights: Weights, stored: Mapping[str, Any]) -> None:
        self.bindings = [binding for binding in plan.bindings if isinstance(binding, State)]
        self.lock = threading.RLock()
        self._weights = weights
        self._placed: dict[State, Storage] = {}
        # What a saved program's state was, until it is placed.
        self._saved = {state: stored[_key(state)] for state in self.bindings if _key(state) in stored}
        for state in self.bindings:
            if (start := self._saved.get(state) or self._initial(state)) and (
                start.storage.nbytes != state.nbytes
            ):
                raise ArgumentError(
                    f"the value of the state '{state.name}' has the wrong size; save it again"
                )

    def place(self) -> dict[Slot, Storage]:
        """Each state on its device, as that is now."""
        for state in self.bindings:
            allocator, old = allocator_for(state.device), self._placed.get(state)
            if old is None or old.allocator is not allocator:
                new = Storage.allocate(state.nbytes, state.device, allocator)
                _fill(new, self._current(state))
                self._placed[state] = new
        self._saved = {}
        return {state.slot: storage for state, storage in self._placed.items()}

    def reset(self) -> None:
        with self.lock:
            self._saved = {}
            for state, storage in self._placed.items():
                _fill(storage, self._initial(state))

    def snapshot(self) -> dict[str, Resident]:
        """Copies on the host of those that may have changed, as weights from which `States` starts."""
        with self.lock:
            changed = {_key(state): _copy(storage) for state, storage in self._placed.items() if state.nbytes}
            return {_key(state): saved for state, saved in self._saved.items()} | changed

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Any]:
        """Gives a function that undoes the calls made in the block, and calls it at the end."""
        with self.lock:
            before = self.snapshot()

            def restore() -> None:
                for state, storage in self._placed.items():
                    _fill(storage, before.get(_key(state)) or self._initial(state))

            try:
                yield restore
            finally:
                restore()

    def _initial(self, state: State) -> Resident | None:
        return None if state.initial is None else self._weights.resident(state.initial, CPU)

    def _current(self, state: State) -> Resident | None:
        if state in self._placed:
            return Resident(self._placed[state], "")
        return self._saved.get(state) or self._initial(state)


def _key(state: State) -> str:
    return f"#state {state.name}"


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
