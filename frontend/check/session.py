"""`devir.checking`: starts and ends a check."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator

import torch

from devir.frontend.check import stack
from devir.frontend.check.findings.costs import Costs
from devir.frontend.check.findings.log import Log
from devir.frontend.check.machine import Machine
from devir.frontend.check.mode import DeviceMode
from devir.frontend.check.pretend import autograd, cuda, execution, streams, tensors
from devir.frontend.check.pretend.patches import Patches
from devir.frontend.check.report import Report
from devir.frontend.torch_internals import function_modes, preserved_default_device
from devir.runtime.device import MAX_INDEX
from devir.runtime.errors import ArgumentError, DeviceError

# The patches are the whole process's.
_lock = threading.Lock()


@contextlib.contextmanager
def checking(count: int = 2) -> Iterator[Report]:
    """Runs the block as if the machine had `count` GPUs, and fills a report with its device bugs.

    Values are computed on the CPU. A device error does not stop the block, so one run finds all of them.
    Afterwards, every tensor is an ordinary one on the CPU.
    """
    with running(count) as machine:
        yield machine.log.report


@contextlib.contextmanager
def running(count: int) -> Iterator[Machine]:
    if type(count) is not int or not 1 <= count <= MAX_INDEX + 1:
        raise ArgumentError(f"the number of GPUs must be an integer from 1 to {MAX_INDEX + 1}, not {count!r}")
    stack.forget_sources()
    outer = next((mode.machine for mode in function_modes() if isinstance(mode, DeviceMode)), None)
    with tempfile.TemporaryFile("a+b") as spool, preserved_default_device():
        log = Log(spool)
        try:
            with (
                _nested(outer, count, log) if outer and outer.is_running else _started(count, log) as machine
            ):
                yield machine
        finally:
            log.collect_from_forks()


@contextlib.contextmanager
def _started(count: int, log: Log) -> Iterator[Machine]:
    if not _lock.acquire(blocking=False):
        raise DeviceError("another thread is running a check; run one at a time")
    machine = Machine(count, log)
    mode = DeviceMode(machine)
    try:
        with Patches(machine) as patches:
            patches.callback(torch.set_default_dtype, torch.get_default_dtype())
            cuda.install(patches)
            streams.install(patches)
            tensors.install(patches)
            autograd.install(patches, mode)
            execution.install(patches, mode)
            with mode:
                yield machine
    finally:
        machine.is_running = False
        _lock.release()


@contextlib.contextmanager
def _nested(machine: Machine, count: int, log: Log) -> Iterator[Machine]:
    """A check inside another has its own report, and the same tensors."""
    saved = machine.count, machine.log, machine.costs, machine.current.index
    machine.count, machine.log, machine.costs = count, log, Costs(log)
    try:
        yield machine
    finally:
        machine.count, machine.log, machine.costs, machine.current.index = saved
