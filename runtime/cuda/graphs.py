"""Launches the steps of a `Graph` as one, whatever the addresses of the caller's tensors."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from typing import Any

from devir.runtime.cuda.driver.interface import CaptureInvalidated, Driver
from devir.runtime.cuda.streams import OpenStream, Streams
from devir.runtime.cuda.work import GpuWork, KernelWork

# For how many sets of addresses a step's capture is kept. A caching allocator goes round a few.
_KEPT_CAPTURES = 8


class _Part:
    """Gives the node that a step is for the present words of one frame."""

    def __init__(self, driver: Driver, work: GpuWork, words: array[int], side: OpenStream) -> None:
        self._driver, self.work, self._words, self._side = driver, work, words, side
        self._kernel: Any = None
        self._captures: dict[tuple[int, ...], Any] = {}
        self.values: tuple[int, ...] = ()  # of the work's varying slots, in the last node

    def node(self, values: tuple[int, ...]) -> Any:
        """None if the step has nothing to do at these sizes."""
        work, self.values = self.work, values
        if isinstance(work, KernelWork):
            self._kernel = self._kernel or work.node(self._words)
            work.set_parameters(self._words)
            return self._kernel
        # Only a capture shows what a library launches.
        if values not in self._captures:
            if len(self._captures) >= _KEPT_CAPTURES:
                del self._captures[next(iter(self._captures))]
            enqueue = functools.partial(work.enqueue, self._words)
            self._captures[values] = self._driver.capture(enqueue, self._side.handle)
        return self._captures[values]


class Replay:
    """Sizes that come once are launched step by step. When they come again, the steps become a graph.

    It runs in `stream`, and captures in `side`.
    """

    def __init__(
        self,
        driver: Driver,
        streams: Streams,
        stream: OpenStream,
        side: OpenStream,
        works: Sequence[GpuWork],
        words: array[int],
    ) -> None:
        self._driver, self._streams, self._stream, self._side = driver, streams, stream, side
        self._works, self._words = works, words
        self._has_run = False
        self._graph: Any = None
        self._varying: list[tuple[int, _Part]] = []  # with the positions of their nodes

    def __call__(self) -> None:
        stream = self._streams.select(self._stream)
        # The caller's own capture takes the steps, since it could not follow later changes to a graph.
        if self._has_run and self._streams.capture is None:
            graph, self._graph = self._graph, None  # An error may leave it half changed.
            try:
                self._graph = graph if graph is not None and self._update(graph) else self._build()
            except CaptureInvalidated:
                self._graph = None  # This call does without, and the next tries again.
            if self._graph is not None:
                self._driver.replay(self._graph, stream)
                return
        for work in self._works:
            work.enqueue(self._words, stream)
        self._has_run = True

    def _update(self, graph: Any) -> bool:
        """It fails if a library chooses other kernels for the new addresses."""
        for position, part in self._varying:
            values = part.work.read_varying(self._words)
            if values != part.values and not self._driver.update(graph, position, part.node(values)):
                return False
        return True

    def _build(self) -> Any:
        """None if no step has anything to do."""
        nodes: list[Any] = []
        self._varying = []
        for work in self._works:
            part = _Part(self._driver, work, self._words, self._side)
            if (node := part.node(work.read_varying(self._words))) is not None:
                if work.varying:
                    self._varying.append((len(nodes), part))
                nodes.append(node)
        if not nodes:
            self._works = ()
            return None
        return self._driver.instantiate(nodes)
