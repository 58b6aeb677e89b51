"""A memory budget has room for one lane, so calls take turns in it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devir.runtime.call.mutation import MutatingLane
    from devir.runtime.execute.executor import Executor, Lane


class SharedLane:
    def __init__(self, executor: Executor) -> None:
        # A cycle would keep a dropped program's weights on the GPU until the garbage collector came.
        self._executor = weakref.proxy(executor)
        self._lane: Lane | MutatingLane | None = None
        self._lock = threading.Lock()

    def run(self, values: Sequence[Any]) -> list[Any]:
        with self._lock:
            self._lane = lane = self._lane or self._executor.lane_for_calls()
            return lane.run(values)

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        """Calls wait and the lane is dropped, so that another can have its memory."""
        with self._lock:
            self._lane = None
            yield
