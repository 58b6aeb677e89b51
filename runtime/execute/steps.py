"""A plan's steps in the form in which they run."""

from __future__ import annotations

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from devir.runtime.cpu.thread_pool import pool
from devir.runtime.errors import ExecutionError
from devir.runtime.execute.words import to_word
from devir.runtime.memory.storage import copy_bytes
from devir.runtime.plan import Allocate, Copy, CpuCode, CpuLaunch, CudaLaunch, Read, Step

# Runs some steps on one frame. Returns 0, or the position among them, from 1, of a launch that met a fault.
Action = Callable[[], int | None]


class Schedule:
    """The host's steps in groups that each take one call: a run of CPU launches, a copy or a read.

    Results are allocated before the first group, so an Allocate belongs to none and splits none.
    """

    def __init__(self, groups: Iterable[Sequence[Any]], code: CpuCode, library: Any, threads: int) -> None:
        self._library = library  # The commands point into it.
        self._groups = [(group, self._commands(group)) for group in groups]
        if library is not None:
            self._run = pool(code.pool, threads)

    def _commands(self, group: Sequence[Step]) -> array[int]:
        commands = array("q")
        for step in group:
            if isinstance(step, CpuLaunch):
                commands.extend([self._library[step.kernel], step.items, step.grain, len(step.arguments)])
                commands.extend(step.arguments)
        commands.append(0)
        return commands

    def actions(self, words: array[int]) -> list[tuple[Action, Sequence[Any]]]:
        """Each group's action on the frame `words`, with the group. Both must outlive the actions."""
        return [
            (
                functools.partial(self._run, _pointer(words), _pointer(commands))
                if isinstance(group[0], CpuLaunch)
                else functools.partial(_copy if isinstance(group[0], Copy) else _read, group[0], words),
                group,
            )
            for group, commands in self._groups
        ]


def batched(steps: Iterable[Step]) -> list[list[Step]]:
    """The fewest groups."""
    groups: list[list[Step]] = []
    for cls, run in itertools.groupby((step for step in steps if not isinstance(step, Allocate)), type):
        group: list[Step] = list(run)
        groups += [group] if cls is CpuLaunch else one_by_one(group)
    return groups


def one_by_one(steps: Iterable[Step]) -> list[list[Step]]:
    """A group for each step, so that each can be timed."""
    return [[step] for step in steps if not isinstance(step, Allocate)]


def fault(launch: CpuLaunch | CudaLaunch, number: int) -> ExecutionError:
    message = launch.faults[number - 1]
    return ExecutionError(message if message.startswith(launch.location) else f"{launch.location}: {message}")


def _pointer(words: array[int]) -> ctypes.c_void_p:
    return ctypes.c_void_p(words.buffer_info()[0])


def _read(step: Read, words: array[int]) -> None:
    data = ctypes.string_at(words[step.source], step.dtype.itemsize)
    value = np.frombuffer(data, step.dtype.numpy)[0]
    words[step.slot] = to_word(float(value) if step.dtype.is_float else int(value))


def _copy(step: Copy, words: array[int]) -> None:
    copy_bytes(
        words[step.target], step.target_device, words[step.source], step.source_device, words[step.nbytes]
    )
