"""Destroys CUDA's objects from Python's destructors, which run in any thread at any time.

Nothing here waits for a whole device, since that invalidates every graph capture that is under way on it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from devir.runtime.cuda.driver.interface import Handle
from devir.runtime.cuda.driver.libcuda import RELAXED_CAPTURE, Libcuda


class Lifetimes:
    def __init__(self, runtime: Any, driver: Any, libcuda: Libcuda) -> None:
        self._runtime, self._driver, self._libcuda = runtime, driver, libcuda
        self._process = os.getpid()
        self._fences: list[int] = []  # They are never destroyed, so any thread may wait for them all.
        self._spare: dict[tuple[int, Hashable], list[Any]] = collections.defaultdict(list)

    def owned(self, value: int, destroy: Callable[[int], object], when_idle: bool = False) -> Handle:
        """CUDA itself keeps streams, events and graphs until their work ends. The rest goes `when_idle`."""
        context = self._driver.ctxGetCurrent()
        return Handle(value, functools.partial(self._destroy, context, when_idle, destroy))

    def _destroy(self, context: int, when_idle: bool, destroy: Callable[[int], object], value: int) -> None:
        # What a forked child drops is its parent's, and CUDA does not work there.
        if sys is None or sys.is_finalizing() or os.getpid() != self._process:
            return
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._driver.ctxSetCurrent, self._driver.ctxGetCurrent())
                self._driver.ctxSetCurrent(context)
                mode = self._libcuda.exchange_capture_mode(RELAXED_CAPTURE)
                stack.callback(self._libcuda.exchange_capture_mode, mode)
                if when_idle:
                    self._finish_calls()
                destroy(value)
        except RuntimeError as error:
            warnings.warn(f"CUDA could not release what devir had dropped: {error}", RuntimeWarning, 1)

    def _finish_calls(self) -> None:
        for fence in self._fences[:]:
            self._runtime.eventSynchronize(fence)

    def fence(self) -> Handle:
        def make() -> int:
            event = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
            self._fences.append(event)
            return event

        return self._lent("fence", make)

    def library(self, key: Hashable, make: Callable[[], Any]) -> Handle:
        """Closing cuBLAS waits for the whole device, so a dropped library is kept for the next program."""
        lent = self._lent(key, make)
        self._finish_calls()  # The last program's may still be using its workspace.
        return lent

    def _lent(self, key: Hashable, make: Callable[[], Any]) -> Handle:
        spare = self._spare[self._driver.ctxGetCurrent(), key]
        try:
            return Handle(spare.pop(), spare.append)
        except IndexError:
            pass
        return Handle(make(), spare.append)

    def close_spare_libraries(self) -> None:
        for (_, key), spare in list(self._spare.items()):
            if key != "fence":
                spare.clear()
