"""Which driver a CUDA device's name stands for: CuPy's, unless emulation was asked for."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
import threading
from collections.abc import Iterator

from devir.runtime.cuda.driver.interface import Driver
from devir.runtime.cuda.memory import DeviceAllocator, PinnedAllocator
from devir.runtime.device import MAX_INDEX, Device
from devir.runtime.errors import ArgumentError, DeviceError
from devir.runtime.memory.allocator import Allocator
from devir.runtime.units import parse_bytes

VARIABLE = "DEVIR_EMULATE_CUDA"
EMULATION_HINT = f"to emulate GPUs, use devir.emulate_cuda() or set {VARIABLE}=2"
_DEFAULT_MEMORY = "16GiB"


class Machine:
    """A driver, and an allocator for each of its devices."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._allocators: dict[tuple[int, bool], Allocator] = {}

    def allocator(self, device: Device, pinned: bool = False) -> Allocator:
        """Pinned host memory serves every GPU, but CUDA must be asked for it through one."""
        assert device.index is not None
        key, count = (device.index, pinned), self.driver.count
        if device.index >= count:
            found = "is only cuda:0" if count == 1 else f"are only cuda:0 to cuda:{count - 1}"
            remedy = "emulate more" if self.driver.is_emulated else "check CUDA_VISIBLE_DEVICES"
            raise DeviceError(f"cannot use {device}: there {found}; choose another device, or {remedy}")
        if key not in self._allocators:
            self._allocators.setdefault(key, _new_allocator(self.driver, *key))
        return self._allocators[key]


def _new_allocator(driver: Driver, ordinal: int, pinned: bool) -> Allocator:
    def is_current() -> bool:
        current = in_use()
        return current is not None and current.driver is driver

    return PinnedAllocator(driver, ordinal) if pinned else DeviceAllocator(driver, ordinal, is_current)


_lock = threading.Lock()
_blocks: list[Machine] = []  # those of the `emulate_cuda` blocks that are open
_default: Machine | None = None


def in_use() -> Machine | None:
    """None until CUDA is first needed."""
    innermost = _blocks[-1:]
    return innermost[0] if innermost else _default


def is_emulating() -> bool:
    """It starts nothing."""
    found = in_use()
    return found.driver.is_emulated if found else os.environ.get(VARIABLE, "").strip() not in ("", "0")


def machine(user: object = "CUDA") -> Machine:
    """A failure is not remembered, so it can be put right in the same process."""
    global _default
    if (found := in_use()) is not None:
        return found
    with _lock:
        if (found := in_use()) is None:
            try:
                found = _default = Machine(_default_driver())
            except DeviceError as error:
                raise DeviceError(f"cannot use {user}: {error}") from None
        return found


def _default_driver() -> Driver:
    setting = os.environ.get(VARIABLE, "").strip()
    if setting in ("", "0"):
        from devir.runtime.cuda.driver.cupy_driver import CupyDriver

        try:
            return CupyDriver()
        except DeviceError as error:
            raise DeviceError(f"{error}; {EMULATION_HINT}") from None
    if not re.fullmatch("[0-9]{1,3}", setting) or not 1 <= int(setting) <= MAX_INDEX + 1:
        raise DeviceError(f"{VARIABLE} is {setting!r}; set it to a number of GPUs from 0 to {MAX_INDEX + 1}")
    return _emulator(int(setting), _DEFAULT_MEMORY)


def _emulator(count: int, memory: int | str) -> Driver:
    from devir.runtime.cuda.emulator.driver import EmulatedDriver

    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MAX_INDEX + 1:
        raise ArgumentError(f"cannot emulate {count!r} GPUs; use a count from 1 to {MAX_INDEX + 1}")
    return EmulatedDriver(int(count), parse_bytes(memory))


@contextlib.contextmanager
def emulate_cuda(count: int = 2, memory: int | str = _DEFAULT_MEMORY) -> Iterator[None]:
    """Inside the block, in every thread, CUDA is `count` emulated GPUs with `memory` each.

    They are strict and slow: they are for finding bugs. Programs may be used inside and outside the block,
    but its GPUs' tensors end with it.
    """
    emulated = Machine(_emulator(count, memory))
    _blocks.append(emulated)
    try:
        yield
    finally:
        _blocks.remove(emulated)
