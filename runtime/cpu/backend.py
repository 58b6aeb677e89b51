"""The CPU as a device type. It also runs the steps of the host itself."""

from __future__ import annotations

import ctypes
import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from devir.runtime.cpu import linker, thread_pool
from devir.runtime.cpu.features import check_target
from devir.runtime.device import Device
from devir.runtime.errors import Error
from devir.runtime.execute.backend import Action, Backend, Batch, Session
from devir.runtime.memory.allocator import Allocator, CpuAllocator
from devir.runtime.memory.storage import copy_bytes
from devir.runtime.plan import Copy, CpuCode, Executable, Launch, Plan, ReadScalar
from devir.runtime.plan.words import to_word


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._allocator = CpuAllocator()

    def allocator(self, device: Device) -> Allocator:
        return self._allocator

    def check(self, code: CpuCode) -> None:
        if code.kernels:
            check_target(code)

    def load(self, code: CpuCode, launches: Sequence[Launch]) -> linker.Library:
        check_target(code)
        return linker.link(code.kernels, {launch.kernel for launch in launches})

    def session(self, executable: Executable, kernels: Any, threads: int) -> Session:
        code: Any = executable.code.get("cpu")
        return _CpuSession(kernels, kernels and thread_pool.pool(code.pool, threads))


class _CpuSession(Session):
    """A run of launches is one native call."""

    def __init__(self, library: linker.Library, pool: thread_pool.Run) -> None:
        self._library, self._pool = library, pool

    def prepare(self, plan: Plan, steps: Sequence[Any]) -> list[Batch]:
        batches = []
        for kind, run in itertools.groupby(steps, type):
            if kind is Launch:
                batches.append(self._launches(list(run)))
            else:
                action = _copy if kind is Copy else _read_scalar
                batches += [Batch([step], functools.partial(functools.partial, action, step)) for step in run]
        return batches

    def _launches(self, launches: list[Launch]) -> Batch:
        commands = array("q")
        for launch in launches:
            if len(launch.geometry) != 2:
                raise Error(
                    f"the launch of {launch.kernel} needs its work items and its grain as its geometry"
                )
            commands.extend([self._library[launch.kernel], *launch.geometry, len(launch.arguments)])
            commands.extend(launch.arguments)
        commands.append(0)

        def bind(words: array[int]) -> Action:
            return functools.partial(self._pool, _pointer(words), _pointer(commands))

        return Batch(launches, bind)


def _pointer(words: array[int]) -> ctypes.c_void_p:
    return ctypes.c_void_p(words.buffer_info()[0])


def _read_scalar(step: ReadScalar, words: array[int]) -> None:
    data = ctypes.string_at(words[step.source], step.dtype.itemsize)
    value = np.frombuffer(data, step.dtype.numpy)[0]
    words[step.slot] = to_word(float(value) if step.dtype.is_float else int(value))


def _copy(step: Copy, words: array[int]) -> None:
    copy_bytes(
        words[step.target], step.target_device, words[step.source], step.source_device, words[step.nbytes]
    )
